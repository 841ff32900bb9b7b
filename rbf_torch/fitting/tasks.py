"""What differs between regression and classification: targets, losses and their calibration."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rbf_torch import checks
from rbf_torch.batches import Batch, move_to_device
from rbf_torch.fitting.options import Options
from rbf_torch.fitting.scaling import Scaler, compute_moments, make_identity_scaler, make_scaler
from rbf_torch.limits import MAX_CLASSES
from rbf_torch.solvers.leave_one_out import clip_weights

# It keeps the logits finite where the classes are separable.
LABEL_SMOOTHING = 0.05


@dataclass
class Regression:
    """Targets are values, scaled by `outputs`."""

    outputs: Scaler
    classes = None

    def encode_targets(self, y: Tensor) -> Tensor:
        checks.check_feature_count("y", y, len(self.outputs.unit))
        return self.outputs(move_to_device(y, self.outputs.unit.device))

    def compute_training_loss(self, outputs: Tensor, rows: Batch) -> Tensor:
        return compute_squared_error(outputs, rows)

    def compute_validation_loss(self, outputs: Tensor, rows: Batch) -> float:
        """Return the negative log-likelihood of a row at the best noise level, up to a constant."""
        error = compute_squared_error(outputs, rows._replace(weight=clip_weights(rows.weight)))
        return float(error.nan_to_num(torch.inf).clamp(min=torch.finfo(error.dtype).tiny).log()) / 2


@dataclass
class Classification:
    """Targets are −1 and +1: a column for each class, or one column for two classes."""

    outputs: Scaler
    classes: list[Any]

    def encode_targets(self, y: Tensor) -> Tensor:
        class_count, like = len(self.classes), self.outputs.unit
        check_labels(y, class_count)
        columns = torch.arange(class_count, device=like.device)[int(class_count == 2) :]
        return (move_to_device(y, like.device) == columns).to(like.dtype).mul_(2).sub_(1)

    def compute_training_loss(self, outputs: Tensor, rows: Batch) -> Tensor:
        return compute_cross_entropy(expand_scores(outputs), rows, LABEL_SMOOTHING)

    def compute_validation_loss(self, outputs: Tensor, rows: Batch) -> float:
        """Return the negative log-likelihood of a row at the best temperature."""
        return fit_temperature(expand_scores(outputs.nan_to_num(0.0)), rows)[1]


type Task = Regression | Classification


def make_task(rows: Batch, classes: list[Any] | None, options: Options, like: Tensor) -> Task:
    """Return the task of the raw `rows`, whose targets get the dtype and device of `like`."""
    assert rows.y is not None
    if classes is not None:
        output_count = len(classes) - (len(classes) == 2)
        return Classification(make_identity_scaler(output_count, like), classes)
    if not options.scale:
        return Regression(make_identity_scaler(rows.y.shape[1], like))
    mean, deviation = compute_moments(rows.y, rows.weight)
    unit = torch.where(deviation > torch.finfo(like.dtype).tiny, deviation, 1.0)
    return Regression(make_scaler(mean * options.bias, unit, torch.ones_like(unit), False, like))


def check_class_count(class_count: int) -> None:
    if class_count > MAX_CLASSES:
        remedy = "If y is a quantity, use regression; otherwise merge the rare classes"
        raise checks.make_argument_error(
            "y", f"at most {MAX_CLASSES:,} classes", f"{class_count:,}", remedy
        )


def check_labels(labels: Tensor, class_count: int) -> None:
    expected = f"one column of integer class indices in [0, {class_count - 1}]"
    if labels.shape[1] != 1:
        raise checks.make_argument_error("y", expected, f"{labels.shape[1]} columns")
    is_invalid = (labels < 0) | (labels >= class_count) | (labels != labels.long())
    if is_invalid.any():
        row = int(is_invalid.nonzero()[0, 0])
        raise checks.make_argument_error("y", expected, f"{labels[row].item()} at row {row}")


def expand_scores(scores: Tensor) -> Tensor:
    """Return one score per class. A single score is the second class's lead over the first."""
    return torch.cat([torch.zeros_like(scores), scores], -1) if scores.shape[-1] == 1 else scores


def link_scores(scores: Tensor, knee: Tensor) -> Tensor:
    """Return logits in the order of the scores. With a `knee` of 0 they are the scores themselves.

    Least-squares scores estimate 2p − 1, so their logits are log p, bent to stay finite where
    that estimate is negative. The larger the `knee`, the sharper the bend.
    """
    signed = torch.cat([-scores, scores], -1) if scores.shape[-1] == 1 else scores
    t = knee * (signed + 1) / 2
    # Below −20, log softplus(t) is t to the precision of float32.
    bent = F.softplus(t.clamp(min=-20)).log() + (t + 20).clamp(max=0)
    return torch.where(knee > 0, bent, expand_scores(scores))


def decode_labels(rows: Batch) -> Tensor:
    """Return the class indices, `(N,)`, of encoded targets."""
    assert rows.y is not None
    return expand_scores(rows.y).argmax(-1)


def compute_squared_error(outputs: Tensor, rows: Batch) -> Tensor:
    assert rows.y is not None
    return compute_weighted_mean((outputs - rows.y).square().mean(-1), rows.weight)


def compute_cross_entropy(logits: Tensor, rows: Batch, smoothing: float = 0.0) -> Tensor:
    labels = decode_labels(rows)
    losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    return compute_weighted_mean(losses, rows.weight)


def fit_temperature(logits: Tensor, rows: Batch) -> tuple[float, float]:
    """Return the divisor of `logits` with the lowest log loss, and that loss."""
    labels, weight = decode_labels(rows), clip_weights(rows.weight)
    # As if one more row had been wrong, so that a run of right answers does not mean certainty.
    target_logits = logits.gather(1, labels[:, None])[:, 0].lerp(
        logits.mean(1), 1 / (len(labels) + 2)
    )
    best = logits.new_zeros(())
    # The loss is convex in the factor, so each grid of log₂ factors brackets the minimum.
    for spacing in (4.0, 1.0, 0.25, 0.0625):
        powers = best + spacing * torch.arange(-2, 3, device=logits.device)
        losses = torch.stack(
            [(logits * 2**power).logsumexp(1) - target_logits * 2**power for power in powers]
        )
        loss, index = compute_weighted_mean(losses, weight).nan_to_num(torch.inf).min(0)
        best = powers[index]
    return 2 ** -float(best), float(loss)


def compute_weighted_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    """Along the last axis. It is 0 if every weight is."""
    if weight is None:
        return values.mean(-1)
    # Normalised before the cast, since float32 may not hold the weights' own scale.
    total = weight.sum(-1, keepdim=True)
    return (values * (weight / total.where(total > 0, 1)).to(values.dtype)).sum(-1)
