"""Starting the RBF layers inside a user's own module from the data."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import LearningRateFinder, WeightAveraging
from pytorch_lightning.strategies import FSDPStrategy
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from rbf_torch import checks, distributed
from rbf_torch.batches import Source
from rbf_torch.cluster.base import Clusterer
from rbf_torch.cluster.kmeans import OnlineKMeans
from rbf_torch.cluster.placement import Method
from rbf_torch.conversion import convert_to_tensor
from rbf_torch.lightning import isolation, loaders
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.nn.readout import solve_readout
from rbf_torch.ops.precision import get_compute_dtype
from rbf_torch.randomness import check_seed, draw_seed

# The activations that are kept for one layer, however wide they are: 128 MiB in float32.
MAX_CELLS = 2**25
# Solved class scores are ± this: confident, yet with a gradient left to learn from.
LOGIT = 2.0
REMEDY = "Pass forward=, a function of the module and a batch that runs every layer"


class _Reached(Exception):
    """Ends a forward pass at a layer's input."""

    def __init__(self, layer: nn.Module, x: Tensor) -> None:
        self.layer, self.x = layer, x


class InitFromData(Callback):
    """Runs `init_from_data` on each `RBFLayer` whose centres are still random, on its inputs.

    It also fits each clusterer that has no centres yet, to the rows that the module passes to it.
    Layers go in the order that the data meets them, before the first step. A layer that
    `is_initialized` keeps its centres, and a resumed run changes nothing. All ranks get the same
    result. Other layers' buffers and modes, and the global random state, stay as they were.

    Args:
        method: How centres are placed, as for `RBFLayer.init_from_data`.
        solve: Whether to solve the `nn.Linear` after the last RBF layer too, for batches `(x, y)`,
            unless that layer `is_trained`. An integer `y` is class indices.
        ridge: The penalty for that solve.
        max_rows: The most rows that a layer is started from.
        forward: `forward(module, batch)` runs a batch through the layers. By default that is
            `module(x)` or, where that cannot work, `training_step`.
        seed: `None` follows torch's global generator.
    """

    def __init__(
        self,
        method: Method = "kmeans",
        *,
        solve: bool = False,
        ridge: float | str = "auto",
        max_rows: int = 20_000,
        forward: Callable[[Any, Any], Any] | None = None,
        seed: int | None = None,
    ) -> None:
        self.method, self.solve, self.forward = method, solve, forward
        self.ridge, self.seed = checks.check_auto_or_number("ridge", ridge), check_seed(seed)
        self.max_rows = checks.check_integer("max_rows", max_rows)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning runs a learning-rate finder first, which would then measure random centres.
        callbacks = list(trainer.callbacks)  # type: ignore[attr-defined]
        for index, callback in enumerate(callbacks):
            if isinstance(callback, LearningRateFinder) and self in callbacks[index:]:
                callbacks.insert(index, callbacks.pop(callbacks.index(self)))
                trainer.callbacks = callbacks  # type: ignore[attr-defined]
                break

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # `trainer.ckpt_path` does not identify a resumed run, since the finders set it too.
        if trainer._checkpoint_connector._loaded_checkpoint.get("global_step"):
            return
        _check_unsharded(trainer, pl_module)
        layers = [part for part in pl_module.modules() if _is_initializable(part)]
        with torch.no_grad(), isolation.isolate_module(pl_module, layers):
            self._initialize(trainer, pl_module, layers)
        _share_clusterers(trainer, pl_module)

    def _initialize(self, trainer: Trainer, module: LightningModule, layers: list[Any]) -> None:
        group = loaders.group_of(trainer)
        own_status = [_get_status(layer) for layer in layers]
        own_seed = draw_seed(None) if self.seed is None else self.seed
        status, seed = distributed.gather_results(group, lambda: (own_status, own_seed))[0]
        random = [layer for layer, (is_set, _) in zip(layers, status) if not is_set]
        untrained = [layer for layer, (_, is_trained) in zip(layers, status) if not is_trained]
        if layers and not (random or (self.solve and untrained)):
            return
        # A solve needs the last layer, which may be any of them.
        candidates = [layer for layer in layers if self.solve and isinstance(layer, RBFLayer)]
        waiting, last = [layer for layer in layers if layer in random + candidates], None
        while waiting:
            found = distributed.run_on_all_ranks(
                group, lambda: self._inputs(trainer, waiting, seed)
            )
            indices = distributed.gather_results(group, lambda: min(found, default=None))  # noqa: B023
            index = next((index for index in indices if index is not None), None)
            if index is None:
                break
            layer = waiting.pop(index)
            rows = found.get(index, [])
            widths = distributed.gather_results(group, lambda: [x.shape[1] for x, _ in rows[:1]])  # noqa: B023
            empty = torch.empty(0, max(widths)[0], device=layer.centers.device, dtype=torch.float32)
            x = torch.cat([x for x, _ in rows] or [empty])
            if isinstance(layer, Clusterer):
                _fit_clusterer(layer, x, seed, group)
                continue
            if layer in random:
                layer.init_from_data(x, self.method, seed=seed, group=group)
            last = layer, x, [y for _, y in rows]
        if (last is None and self.solve) or len(waiting) == len(random) == len(layers):
            raise checks.make_argument_error(
                "module", "an RBFLayer that batches reach", "none", REMEDY
            )
        skipped = set(waiting) & set(random)
        if names := [name for name, part in module.named_modules() if part in skipped]:
            message = f"No batch reaches {', '.join(names)}, so InitFromData skips that. {REMEDY}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if self.solve and last is not None and last[0] in untrained:
            self._solve(trainer, *last, seed)

    def _inputs(
        self, trainer: Trainer, layers: list[Any], seed: int
    ) -> dict[int, list[tuple[Tensor, Any]]]:
        """Rows and targets at whichever of `layers` comes first, under its position in them."""

        def stop_pass(layer: nn.Module, x: Any) -> None:
            raise _Reached(layer, convert_to_tensor("x", x))

        first_index, rows, count = None, [], 0
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(isolation.intercept_inputs(layer, stop_pass))
            for batch in _batches(trainer, seed):
                try:
                    self._run(trainer, batch)
                    break  # The pass met none of them.
                except _Reached as reached:
                    index, x = layers.index(reached.layer), reached.x  # type: ignore[arg-type]
                if first_index in (None, index):
                    first_index, x = index, x.reshape(-1, x.shape[-1])
                    y = batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
                    like = x if isinstance(layers[index], Clusterer) else layers[index].centers
                    rows.append((x.to(get_compute_dtype(like.dtype), copy=True), y))
                    count += len(x) * trainer.world_size
                if count >= min(self.max_rows, MAX_CELLS // x.shape[-1]):
                    break
        return {} if first_index is None else {first_index: rows}

    def _run(self, trainer: Trainer, batch: Any) -> None:
        module = trainer.lightning_module
        with trainer.precision_plugin.forward_context(), isolation.preserve_clusterers(module):
            if self.forward is not None:
                self.forward(module, batch)
                return
            if is_overridden("forward", module):
                # `training_step` may reshape or unpack the batch first.
                with suppress(RuntimeError, TypeError, ValueError, AttributeError, IndexError):
                    module(batch[0] if isinstance(batch, list | tuple) else batch)
                    return
            module.training_step(batch, 0)

    def _solve(
        self, trainer: Trainer, layer: RBFLayer, x: Tensor, targets: list[Any], seed: int
    ) -> None:
        group, modules = loaders.group_of(trainer), dict(trainer.lightning_module.named_modules())
        names = distributed.gather_results(group, lambda: self._readout_name(trainer, layer, seed))
        if not any(names):
            expected = "an nn.Linear directly after the last RBFLayer"
            raise checks.make_argument_error("module", expected, "none", "Pass solve=False")
        linear: Any = modules[next(filter(None, names))]
        source = distributed.run_on_all_ranks(
            group, lambda: Source(x, _as_outputs(targets, linear), targets=True)
        )
        solve_readout(layer, linear, source, self.ridge, "auto", group)

    def _readout_name(self, trainer: Trainer, layer: RBFLayer, seed: int) -> str | None:
        outputs: list[Tensor] = []
        linears = {
            module: name
            for name, module in trainer.lightning_module.named_modules()
            if isinstance(module, nn.Linear)
        }

        def stop_pass(linear: nn.Module, args: Any) -> None:
            if any(args[0] is output for output in outputs):
                raise _Reached(linear, args[0])

        with ExitStack() as hooks:
            hooks.enter_context(layer.register_forward_hook(lambda *call: outputs.append(call[2])))
            for linear in linears:
                hooks.enter_context(linear.register_forward_pre_hook(stop_pass))
            for batch in _batches(trainer, seed):
                try:
                    self._run(trainer, batch)
                    return None
                except _Reached as reached:
                    return linears[reached.layer]  # type: ignore[index]
        return None


def _is_initializable(module: nn.Module) -> bool:
    # The rows of a batched clusterer's problems cannot be pooled over the batches.
    return isinstance(module, RBFLayer) or (isinstance(module, Clusterer) and not module.batched)


def _get_status(layer: RBFLayer | Clusterer) -> tuple[bool, bool]:
    """Return whether the centres are set, and whether no readout may be solved on them."""
    if isinstance(layer, Clusterer):
        return layer.is_fitted, True
    return layer.is_initialized, layer.is_trained


def _fit_clusterer(clusterer: Clusterer, x: Tensor, seed: int, group: Any) -> None:
    is_small = sum(distributed.gather_results(group, lambda: len(x))) < clusterer.n_clusters
    fit = (
        clusterer.partial_fit if is_small and isinstance(clusterer, OnlineKMeans) else clusterer.fit
    )
    with torch.random.fork_rng([]):
        # Only a clusterer without a seed of its own draws from this.
        torch.default_generator.manual_seed(seed)
        fit(x, group=group)


def _share_clusterers(trainer: Trainer, module: LightningModule) -> None:
    """Weight averaging has copied the module while the buffers of its clusterers were empty."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging) and callback._average_model is not None:
            for own, copy in zip(module.modules(), callback._average_model.module.modules()):
                if isinstance(copy, Clusterer) and not copy.is_fitted:
                    copy.load_state_dict(own.state_dict())


def _check_unsharded(trainer: Trainer, module: LightningModule) -> None:
    """During a forward pass FSDP exposes temporary parameters, and discards writes into them."""
    is_fully_sharded = any(hasattr(part, "unshard") for part in module.modules())
    if is_fully_sharded or isinstance(trainer.strategy, FSDPStrategy):
        remedy = "Remove InitFromData, and call init_from_data before the module is sharded"
        raise checks.make_argument_error("module", "unsharded parameters", "FSDP shards", remedy)


def _batches(trainer: Trainer, seed: int) -> Iterator[Any]:
    """Training batches as `training_step` gets them."""
    return (loaders.as_in_a_step(trainer, b) for b in loaders.shuffled_batches(trainer, seed))


def _as_outputs(targets: list[Any], linear: nn.Linear) -> Tensor:
    count = linear.out_features
    if not all(isinstance(y, Tensor) for y in targets):
        raise checks.make_argument_error(
            "batch", "(x, y), for solve=True", "one without a tensor of targets"
        )
    y = torch.cat(targets) if targets else linear.weight.new_empty(0, count)
    if y.is_floating_point():
        return y
    classes = max(count, 2)
    if ((y < 0) | (y >= classes)).any():
        remedy = "Give amounts as floats"
        raise checks.make_argument_error(
            "y", f"class indices from 0 to {classes - 1}", "others", remedy
        )
    is_class = y.reshape(-1, 1) == torch.arange(classes, device=y.device)[classes - count :]
    return LOGIT * (2 * is_class.to(get_compute_dtype(linear.weight.dtype)) - 1)
