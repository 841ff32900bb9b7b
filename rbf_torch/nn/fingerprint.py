"""A hash of everything that determines the activations of an RBF layer."""

import hashlib

import torch
from torch import Tensor

from rbf_torch import basis_functions, checks
from rbf_torch.nn.center_state import STATUS_BUFFER_NAMES
from rbf_torch.nn.layer import RBFLayer


def compute_fingerprint(layer: RBFLayer) -> Tensor:
    """Return a 48-bit hash as a float64 tensor, `(1,)`, which represents it exactly.

    It depends on values only: not on the device, the dtype, or which tensors are learned.
    """
    options = layer.sigma_per, layer.normalize, layer.groups, layer.log_output
    digest = hashlib.sha256(repr((_get_basis_id(layer), *options)).encode())
    tensors = dict((*layer.named_parameters(), *layer.named_buffers()))
    for name in sorted(tensors.keys() - STATUS_BUFFER_NAMES):
        digest.update(tensors[name].detach().cpu().double().numpy().astype("<f8").tobytes())
    return torch.tensor([int.from_bytes(digest.digest()[:6])], dtype=torch.float64, device="cpu")


def check_fingerprint(fingerprint: Tensor, layer: RBFLayer) -> None:
    """Raise unless `fingerprint` is that of `layer`, or is empty because its layer is unknown."""
    if len(fingerprint) and fingerprint.tolist() != compute_fingerprint(layer).tolist():
        raise checks.make_argument_error(
            "data",
            "a LeastSquares of this network's current centres, widths and basis",
            "one that was computed with different ones",
            "Call least_squares again, or pass the rows",
        )


def _get_basis_id(layer: RBFLayer) -> str:
    try:
        return basis_functions.get_basis_name(layer.basis)
    except ValueError:
        return getattr(layer.basis, "__qualname__", type(layer.basis).__qualname__)
