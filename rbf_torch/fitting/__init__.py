"""The pipeline from raw data to a fitted model."""
