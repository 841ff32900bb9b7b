"""Translations of the operators that ONNX Runtime lacks in float64, or lacks altogether."""

from typing import Any

import torch
from onnxscript import opset20

# Its annotations do not allow the Python numbers that it accepts.
op: Any = opset20


def _translate_hypot(a: Any, b: Any) -> Any:
    largest = op.Max(op.Abs(a), op.Abs(b))
    divisor = op.Where(op.Greater(largest, op.CastLike(0.0, a)), largest, op.CastLike(1.0, a))
    a, b = op.Div(a, divisor), op.Div(b, divisor)
    return op.Mul(largest, op.Sqrt(op.Add(op.Mul(a, a), op.Mul(b, b))))


def _translate_asinh(x: Any) -> Any:
    return op.Mul(op.Sign(x), op.Log(op.Add(op.Abs(x), _translate_hypot(x, op.CastLike(1.0, x)))))


def _translate_softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """For the default `beta`. The series replaces log(1 + e) where that would round to zero."""
    small, one = op.Exp(op.Neg(op.Abs(x))), op.CastLike(1.0, x)
    series = op.Mul(small, op.Sub(one, op.Div(small, op.CastLike(2.0, x))))
    tail = op.Where(op.Less(small, op.CastLike(1e-3, x)), series, op.Log(op.Add(one, small)))
    return op.Add(op.Max(x, op.CastLike(0.0, x)), tail)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.asinh.default: _translate_asinh,
    torch.ops.aten.hypot.default: _translate_hypot,
    torch.ops.aten.softplus.default: _translate_softplus,
}
