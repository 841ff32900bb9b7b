"""Running batches through a user's module to see its inputs, without side effects."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import nn

from rbf_torch.cluster.base import Clusterer
from rbf_torch.nn.rollback import restore_on_failure

# The methods through which a module passes rows to a clusterer, beside calling it.
CLUSTERER_METHOD_NAMES = ("partial_fit", "predict")


@contextmanager
def isolate_module(module: LightningModule, targets: list[nn.Module]) -> Iterator[None]:
    """The module runs as in training, with batch statistics. Only `targets` keep their changes.

    If the block fails, they are restored too.
    """
    others = [part for part in module.modules() if part not in targets]
    buffers = [
        (p, name, b, b.clone()) for p in others for name, b in p.named_buffers(recurse=False)
    ]
    device = module.device
    own_devices = [] if device.type == "cpu" else [device.index or 0]
    module.log = lambda *args, **kwargs: None  # type: ignore[method-assign]
    try:
        with (
            torch.random.fork_rng(own_devices, device_type=device.type),
            restore_on_failure(*targets),
            preserve_clusterers(module, only_on_failure=True),
        ):
            yield
    finally:
        del module.log
        for part, name, buffer, values in buffers:
            setattr(part, name, buffer.copy_(values))


@contextmanager
def preserve_clusterers(module: nn.Module, only_on_failure: bool = False) -> Iterator[None]:
    """Undo the block's fits and updates, which replace a clusterer's buffers with new tensors."""
    clusterers = [part for part in module.modules() if isinstance(part, Clusterer)]
    states = [(dict(part._buffers), part.labels, part._holds_only_init) for part in clusterers]
    with ExitStack() as restoration:

        @restoration.callback
        def restore_states() -> None:
            for part, (buffers, labels, holds_only_init) in zip(clusterers, states):
                part._buffers.update(buffers)
                part.labels, part._holds_only_init = labels, holds_only_init

        yield
        if only_on_failure:
            restoration.pop_all()


@contextmanager
def intercept_inputs(layer: nn.Module, receive: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    """Within the block, `receive(layer, rows)`, which must raise, runs in place of `layer`."""

    def receive_arguments(*args: Any, **kwargs: Any) -> None:
        receive(layer, args[0] if args else kwargs.get("x", kwargs.get("data")))

    names = CLUSTERER_METHOD_NAMES if isinstance(layer, Clusterer) else ()
    with layer.register_forward_pre_hook(
        lambda _, args, kwargs: receive_arguments(*args, **kwargs), with_kwargs=True
    ):
        layer.__dict__.update(dict.fromkeys(names, receive_arguments))
        try:
            yield
        finally:
            for name in names:
                del layer.__dict__[name]
