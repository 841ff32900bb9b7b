"""A gradient step that a GPU replays as one CUDA graph."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

# Eager steps that run the kernels' self-tests and allocate the optimizer's state.
WARM_UP_STEPS = 3


class GraphedStep:
    """Calling it with a batch lowers `compute_loss(batch)` by one step of a fused `optimizer`.

    Every batch has the same shape. The optimizer's scheduler has to exist already.
    """

    def __init__(
        self, compute_loss: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer
    ) -> None:
        self._compute_loss, self._optimizer = compute_loss, optimizer
        self._graph: torch.cuda.CUDAGraph | None = None
        self._batch: Tensor | None = None
        self._call_count = 0

    def __call__(self, batch: Tensor) -> None:
        self._call_count += 1
        if not batch.is_cuda:
            return self._run_step(batch)
        with torch.cuda.device(batch.device):
            if self._call_count <= WARM_UP_STEPS:
                return self._warm_up(batch)
            if self._call_count == WARM_UP_STEPS + 1:
                self._capture_step(batch)
            if self._graph is None or self._batch is None:
                return self._run_step(batch)
            self._batch.copy_(batch)
            self._graph.replay()

    def _run_step(self, batch: Tensor) -> None:
        self._optimizer.zero_grad()
        with torch.enable_grad():
            self._compute_loss(batch).backward()
        self._optimizer.step()

    def _warm_up(self, batch: Tensor) -> None:
        # torch requires the steps before a capture to run on a side stream.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._run_step(batch)
        torch.cuda.current_stream().wait_stream(stream)

    def _capture_step(self, batch: Tensor) -> None:
        self._batch, graph = batch.clone(), torch.cuda.CUDAGraph()
        for group in self._optimizer.param_groups:
            # A scheduler writes a tensor learning rate in place, where the graph reads it.
            group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=batch.device)
            group["capturable"] = True
        self._optimizer.zero_grad()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._run_step(self._batch)
            self._graph = graph
        except RuntimeError as error:  # A custom basis may read a value, which a capture forbids.
            warnings.warn(
                f"Gradient steps run without a CUDA graph: {error}", RuntimeWarning, stacklevel=2
            )
