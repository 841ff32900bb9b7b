"""The stages of scripts/gpu_check.py. None of these modules imports Triton or starts CUDA."""
