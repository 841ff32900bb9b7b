"""The fitted model: raw features in, predictions in the target's own units or labels out."""

from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor, nn

from rbf_torch import checks
from rbf_torch.batches import CHUNK_CELLS, move_to_device
from rbf_torch.conversion import convert_to_rows, select_columns
from rbf_torch.fitting import table_io, tasks
from rbf_torch.fitting.conditioning import ResidualProcess
from rbf_torch.fitting.group_effects import GroupEffects
from rbf_torch.fitting.noise import NoiseModel
from rbf_torch.fitting.scaling import Ramps, Scaler, project_rows
from rbf_torch.fitting.uncertainty import Uncertainty
from rbf_torch.nn.network import RBFNetwork
from rbf_torch.ops.precision import promote_to_float

# At this many widths, float32 still tells apart centres that are a hundredth of a width apart.
FAR_WIDTHS = 1e4
_PART_CLASSES: dict[str, Any] = {
    "noise_model": NoiseModel,
    "group_effects": GroupEffects,
    "residual_process": ResidualProcess,
}
_OPTIONAL_PARTS = ("ramps", "fine_tuned", *_PART_CLASSES)


class RBFModel(nn.Module):
    """What a fit returns: scaling, an optional projection, and one or two `RBFNetwork`s.

    A regressor's outputs are in the target's units. A classifier's are one score per class, the
    highest of which decides; with two classes there is one score, and its sign decides.

    Attributes:
        network: The `RBFNetwork`, which sees `transform(x)`.
        fine_tuned: `None`, or a second `RBFModel` whose outputs are averaged with the network's.
        classes: The labels in the order of the scores, or `None` for regression.
        feature_names: The names of the columns that it was fitted on, or `None` without names.
        schema: The encoding of a table's columns, as `tables.Schema.to_dict` gives it, or `None`.
        choices: What the fit found and chose, such as `validation`, `n_centers` and `solver`.

    Shape:
        `(*, D)` to `(*, T)`. Float64 inputs give float64 outputs, which can hold a large offset.
    """

    projection: nn.Parameter | None
    ramps: Ramps | None
    fine_tuned: "RBFModel | None"
    fine_tuned_weight: Tensor
    noise_model: NoiseModel | None
    group_effects: GroupEffects | None
    residual_process: ResidualProcess | None
    temperature: Tensor
    knee: Tensor
    feature_names: list[str] | None = None
    schema: dict[str, Any] | None = None

    def __init__(
        self,
        inputs: Scaler,
        projection: Tensor | None,
        network: RBFNetwork,
        outputs: Scaler,
        classes: list[Any] | None = None,
        choices: dict[str, Any] | None = None,
        n_references: int = 0,
        feature_names: list[str] | None = None,
        schema: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.inputs, self.network, self.outputs = inputs, network, outputs
        self.projection = None if projection is None else nn.Parameter(projection.clone())
        self.classes, self.choices = classes, dict(choices or {})
        self.feature_names, self.schema = feature_names, schema
        self.in_features, like = len(inputs.unit), inputs.unit
        self.uncertainty = Uncertainty(n_references, self.in_features, len(outputs.unit), like)
        self.register_buffer("temperature", like.new_ones(()))
        self.register_buffer("knee", like.new_zeros(()))
        self._register_optional_parts()

    def forward(self, x: Tensor) -> Tensor:
        """Raw features, `(*, D)`, to values in the target's units or class scores, `(*, T)`."""
        return self._restore_units(self.compute_scaled_outputs(x), x)

    def transform(self, x: Tensor) -> Tensor:
        """Raw features, `(*, D)`, as the network's inputs, `(*, d)`."""
        checks.check_feature_count("x", x, self.in_features)
        return self.project_inputs(self.inputs(x))

    def project_inputs(self, z: Tensor) -> Tensor:
        """The part of `transform` that follows the scaling."""
        return project_rows(
            z if self.ramps is None else torch.cat([z, self.ramps(z)], -1), self.projection
        )

    @torch.no_grad()
    def predict(self, x: Any) -> Tensor:
        """Regression outputs `(*, T)`, or indices into `classes`, `(*,)`. Checks the values.

        The columns of a data frame are matched by name, in any order, and encoded.
        """
        x = self._convert_rows(x)
        if self.classes is None:
            return self(x)
        parts = x.reshape(-1, self.in_features).split(max(CHUNK_CELLS // len(self.classes), 1))
        best = torch.cat([tasks.expand_scores(self(part)).argmax(-1) for part in parts])
        # A PNN that saw one class has one output too, which is not a lead over another class.
        return best.clamp(max=len(self.classes) - 1).view(x.shape[:-1])

    @torch.no_grad()
    def predict_interval(self, x: Any, confidence_level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Lower and upper bounds, `(*, T)` each, that hold a new target with that probability."""
        level = checks.check_number("confidence_level", confidence_level, positive=True)
        if level >= 1:
            raise checks.make_argument_error("confidence_level", "a number in (0, 1)", level)
        x, score = self._convert_rows(x), NormalDist().inv_cdf((1 + level) / 2)
        mean, std = self.compute_moments(x)
        below, above = (
            (score, score)
            if self.noise_model is None
            else self.noise_model.interpolate_quantiles(score)
        )
        return mean - below * std, mean + above * std

    @torch.no_grad()
    def predict_table(self, table: Any) -> dict[str, Any]:
        """The columns that `rbf-torch predict` writes, as arrays, for a data frame or a file."""
        if self.schema is not None:
            table = table_io.convert_to_table(table, "table")
        x = self._convert_rows(table)
        parts = [
            self.compute_columns(rows) for rows in x.reshape(-1, self.in_features).split(2**14)
        ]
        columns: dict[str, Any] = {
            name: torch.cat([part[name] for part in parts]) for name in parts[0]
        }
        if self.classes is not None:
            columns["prediction"] = [
                self.classes[index] for index in columns["prediction"].tolist()
            ]
        return table_io.insert_empty_rows(columns, table)

    def compute_columns(self, x: Tensor) -> dict[str, Tensor]:
        """For rows `(N, D)`: `prediction`, `std` or each `probability_<label>`, and `novelty`."""
        novelty = self.novelty(x)
        if self.classes is None:
            moments = self.compute_moments(self._convert_rows(x), novelty)
            columns = {name: part.squeeze(1) for name, part in zip(("prediction", "std"), moments)}
        else:
            probabilities = self.log_probabilities(x).exp()[:, : len(self.classes)]
            columns = {"prediction": probabilities.argmax(1)}
            columns |= {f"probability_{c}": p for c, p in zip(self.classes, probabilities.T)}
        return columns | {"novelty": novelty}

    def log_probabilities(self, x: Tensor) -> Tensor:
        """Calibrated log-probabilities of the classes, `(*, C)`."""
        if self.classes is None:
            raise checks.make_argument_error(
                "model", "a classifier", "a regressor", "Call it, or use std"
            )
        return self._compute_logits(x).log_softmax(-1)

    def novelty(self, x: Tensor) -> Tensor:
        """How far rows lie from the training rows, `(*,)`. 95% of rows like those score under 1."""
        checks.check_feature_count("x", x, self.in_features)
        return self.uncertainty.novelty(self.inputs.normalize_columns(x))

    def std(self, x: Tensor, novelty: Tensor | None = None) -> Tensor:
        """The standard deviation of a new target about the prediction, noise included, `(*, T)`.

        Passing the rows' `novelty`, where it is at hand, saves computing it again.
        """
        if self.classes is not None:
            raise checks.make_argument_error(
                "model", "a regressor", "a classifier", "Use log_probabilities"
            )
        # The network's parameters alone must not make the result require a gradient.
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            return self.compute_moments(x, novelty)[1]

    def compute_moments(self, x: Tensor, novelty: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A regression's `forward` and `std` together, from one evaluation of the networks."""
        novelty, outputs = (
            self.novelty(x) if novelty is None else novelty,
            self.compute_scaled_outputs(x),
        )
        scale = None if self.noise_model is None else self.noise_model(x, outputs)
        std = self.uncertainty.compute_std(novelty, scale)
        std = std if self.group_effects is None else self.group_effects.adjust_std(x, std)
        if self.residual_process is not None:
            std = self.residual_process.adjust_std(self.transform(x), std)
        return self._restore_units(outputs, x), std * self.outputs.unit

    def link_scores(self, scores: Tensor) -> Tensor:
        """The calibrated logits, `(*, C)`, of the outputs of `network`."""
        # Normalised activations average the classes' indicators, which gives probabilities.
        logits = (
            scores.log() if self.network.rbf.normalize else tasks.link_scores(scores, self.knee)
        )
        return logits / self.temperature

    def add_fine_tuned(self, model: "RBFModel", weight: float) -> None:
        """Average the outputs with those of `model`, which gets `weight` and no uncertainty."""
        model.uncertainty.references = model.uncertainty.references[:0].clone()
        self.fine_tuned, model.schema = model, None
        self.register_buffer("fine_tuned_weight", self.temperature.new_full((), weight))
        self.choices |= {"solver": "blend", "network_weight": weight}

    @property
    def centers(self) -> Tensor:
        """The centres in raw units, `(M, D)`. Directions that the map ignores are at the mean."""
        z = self.network.rbf.centers.detach()
        if self.projection is not None:
            z = z @ torch.linalg.pinv(self.projection.detach())
        return self.inputs.inverse(z)

    @property
    def output_scale(self) -> Tensor:
        """With `output_shift`, `(T,)` each: from a network's outputs to the target's units."""
        return self.outputs.unit * self.outputs.gain

    @property
    def output_shift(self) -> Tensor:
        """What is added to the network's scaled outputs, `(T,)`."""
        return self.outputs.shift.sum(0)

    def options(self) -> dict[str, Any]:
        """Plain values from which `from_options` makes a model of the same shape."""
        return {
            "in_features": self.in_features,
            "bends": self.inputs.bends,
            "projects": self.projection is not None,
            "network": self.network.options(),
            "classes": self.classes,
            "choices": self.choices,
            "n_references": len(self.uncertainty.references),
            "feature_names": self.feature_names,
            "schema": self.schema,
            "parts": {
                name: part.options() if isinstance(part, RBFModel) else part.get_options()
                for name in _OPTIONAL_PARTS
                if (part := getattr(self, name)) is not None
            },
        }

    @classmethod
    def from_options(
        cls, in_features: int, bends: bool, projects: bool, network: dict[str, Any], **rest: Any
    ) -> Self:
        """An unfitted model, ready for a state dict."""
        parts = rest.pop("parts", {})
        ramps = Ramps(**parts["ramps"]) if "ramps" in parts else None
        row_count = in_features + (0 if ramps is None else ramps.start.numel())
        projection = torch.zeros(row_count, network["in_features"]) if projects else None
        outputs = Scaler(network["out_features"])
        model = cls(Scaler(in_features, bends), projection, RBFNetwork(**network), outputs, **rest)
        model.ramps = ramps
        if "fine_tuned" in parts:
            model.add_fine_tuned(
                cls.from_options(**parts["fine_tuned"]), model.choices["network_weight"]
            )
        for name in parts.keys() & _PART_CLASSES:
            setattr(model, name, _PART_CLASSES[name].from_options(**parts[name]))
        return model

    def _clamp_far_rows(self, z: Tensor) -> Tensor:
        """Normalised activations follow the nearest centre however far a row is, until its
        distances round to the same value or overflow. So far rows are brought in first."""
        layer = self.network.rbf
        if not layer.normalize:
            return z
        centers, reach = layer.centers.detach(), FAR_WIDTHS * layer.sigma.detach().max()
        return z.maximum(centers.amin(0) - reach).minimum(centers.amax(0) + reach)

    def _restore_units(self, outputs: Tensor, x: Tensor) -> Tensor:
        is_double = promote_to_float(x[..., :0]).dtype == torch.float64
        return self.outputs.inverse(outputs.double() if is_double else outputs)

    def _convert_rows(self, x: Any) -> Tensor:
        if self.schema is not None and table_io.is_table(x):
            x = table_io.encode_table("x", x, self.schema)
        x = select_columns("x", x, self.feature_names)
        x = move_to_device(convert_to_rows("x", x, self.in_features), self.temperature.device)
        checks.check_finite("x", x)
        return x

    def _evaluate_network(self, x: Tensor) -> Tensor:
        return self.network(self._clamp_far_rows(self.transform(x)))

    def compute_scaled_outputs(self, x: Tensor) -> Tensor:
        """`forward`, before a regression's outputs get their units."""
        if self.classes is not None and (self.fine_tuned or self.group_effects):
            # Only logits can be mixed, so they are then the scores.
            logits = self._compute_logits(x)
            return logits[..., 1:] - logits[..., :1] if len(self.classes) == 2 else logits
        out = self._evaluate_network(x)
        if self.fine_tuned is not None:
            out = out.lerp(self.fine_tuned._evaluate_network(x), self.fine_tuned_weight)
        out = out if self.group_effects is None else self.group_effects(x, out)
        process = self.residual_process
        return out if process is None else out + process(self.transform(x))

    def _compute_logits(self, x: Tensor) -> Tensor:
        scores = self._evaluate_network(x)
        logits = self.link_scores(scores.double() if x.dtype == torch.float64 else scores)
        if self.fine_tuned is not None:
            logits = logits + self.fine_tuned_weight * (self.fine_tuned._compute_logits(x) - logits)
        if self.group_effects is None:
            return logits
        probabilities = self.group_effects(x, logits.softmax(-1).to(scores.dtype))
        return probabilities.clamp(min=torch.finfo(scores.dtype).tiny).log().to(logits.dtype)

    def _register_optional_parts(self) -> None:
        for name in _OPTIONAL_PARTS:
            if not hasattr(self, name):
                self.register_module(name, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Models that were pickled before format 3 lack these parts.
        super().__setstate__(state)
        self._register_optional_parts()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.choices.items())
