"""One ONNX file from a model's raw columns to its predictions."""

import copy
import logging
import os
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rbf_torch import checks
from rbf_torch.atomic import replace_file
from rbf_torch.fitting.model import RBFModel

PRODUCER_NAME = "rbf_torch"
OPSET, ML_OPSET = 20, 4
# The graph's own values are named with this prefix, so that they differ from any column.
_PREFIX = "rbf_torch/"
_FEATURES, _BATCH = f"{_PREFIX}features", "rows"


class _Outputs(nn.Module):
    def __init__(self, model: RBFModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        novelty = self.model.novelty(x)
        if self.model.classes is None:
            mean, std = self.model.compute_moments(x, novelty)
            return (mean, std, novelty) if mean.shape[1] > 1 else (mean[:, 0], std[:, 0], novelty)
        log_probabilities = self.model.log_probabilities(x)[:, : len(self.model.classes)]
        return log_probabilities.argmax(1), log_probabilities.exp(), novelty


def export_onnx(model: Any, path: str | os.PathLike[str]) -> None:
    """Write an `RBFModel`, or a fitted estimator's, as one ONNX file with a dynamic batch size.

    The inputs are the columns by name, `(N,)` each, or else `x`, `(N, D)`. The outputs are
    `prediction`, then `std` or `probabilities`, and `novelty`. A failed export leaves the old file.
    """
    model = getattr(model, "model_", model)
    if not isinstance(model, RBFModel):
        expected = "an RBFModel, or a fitted regressor or classifier"
        remedy = "Export other modules with torch.onnx.export"
        raise checks.make_argument_error("model", expected, type(model).__name__, remedy)
    try:
        import onnx
        import onnxscript  # noqa: F401
    except ModuleNotFoundError as error:
        message = f'Exporting needs {error.name}. In a clone, run: pip install ".[onnx]"'
        raise ModuleNotFoundError(message, name=error.name) from error
    builder = _GraphBuilder(onnx)
    builder.add_encoder(model)
    proto = _trace_model(model)
    builder.wrap_graph(proto.graph, model)
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", ML_OPSET))
    proto.producer_name = PRODUCER_NAME
    with replace_file(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


def _trace_model(model: RBFModel) -> Any:
    from onnxscript.optimizer import fold_constants, remove_unused_nodes

    from rbf_torch.ops.onnx_operators import TRANSLATIONS

    module = _Outputs(copy.deepcopy(model).cpu().requires_grad_(False)).eval()
    example = torch.zeros(3, model.in_features, dtype=torch.float64, device="cpu")
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    # The exporter warns of optional packages, and of its own deprecations.
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example,),
                dynamic_shapes=({0: torch.export.Dim(_BATCH)},),
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            # ONNX Runtime would warn of each constant that it cannot fold itself.
            fold_constants(program.model)
            remove_unused_nodes(program.model)
    finally:
        logger.setLevel(level)
    return program.model_proto


class _GraphBuilder:
    """Collects the inputs and nodes that go around a traced graph."""

    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.inputs: list[Any] = []
        self.nodes: list[Any] = []

    def add_node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Return the name of the node's output. An input that is an array becomes a constant."""
        names = [
            value
            if isinstance(value, str)
            else self.add_node(
                "Constant", value=self.onnx.numpy_helper.from_array(np.asarray(value))
            )
            for value in inputs
        ]
        output = output or f"{_PREFIX}{operator}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def describe_tensor(self, name: str, dtype: Any, *sizes: int) -> Any:
        element_type = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.onnx.helper.make_tensor_value_info(name, element_type, [_BATCH, *sizes])

    def add_encoder(self, model: RBFModel) -> None:
        if model.schema is None and model.feature_names is None:
            self.inputs.append(self.describe_tensor("x", "float64", model.in_features))
            self.add_node("Identity", "x", output=_FEATURES)
            return
        schema = model.schema or {}
        features = schema.get("inputs") or [
            {"name": name, "fill": [np.nan]} for name in model.feature_names or ()
        ]
        value = self.add_node("Concat", *map(self._encode_column, features), axis=1)
        if scaling := schema.get("scaling"):
            value = self.add_node(
                "Div", self.add_node("Sub", value, scaling["mean"]), scaling["deviation"]
            )
        self.add_node("Identity", value, output=_FEATURES)

    def wrap_graph(self, graph: Any, model: RBFModel) -> None:
        """Put the encoder before the traced `graph`, and name its outputs."""
        self.onnx.compose.add_prefix_graph(graph, f"{_PREFIX}model/", inplace=True)
        self.add_node("Identity", _FEATURES, output=graph.input[0].name)
        self.nodes += graph.node
        taken = {value.name for value in self.inputs}
        outputs: list[Any] = []
        names = "prediction", "std" if model.classes is None else "probabilities", "novelty"
        for name, traced in zip(names, graph.output):
            # A column may be called like an output.
            name, output = name + "_output" * (name in taken), copy.deepcopy(traced)
            if model.classes is not None and not outputs:
                labels = np.array(model.classes)
                labels = labels.astype(object) if labels.dtype.kind == "U" else labels
                self.add_node("Gather", labels, traced.name, output=name)
                output = self.describe_tensor(name, labels.dtype)
            else:
                output.name = self.add_node("Identity", traced.name, output=name)
            outputs.append(output)
        # The exporter's metadata holds stack traces, with the paths of this machine.
        for node in (nodes := copy.deepcopy(self.nodes)):
            del node.metadata_props[:]
        for field, values in {"node": nodes, "input": self.inputs, "output": outputs}.items():
            graph.ClearField(field)
            getattr(graph, field).extend(values)

    def _encode_column(self, feature: dict[str, Any]) -> str:
        """Return the `(N, K)` features of one column, as `tables.encoders.Feature` gives them."""
        name, fill, categories = feature["name"], feature["fill"], feature.get("categories")
        if feature.get("date_format"):
            raise ValueError(
                f"Cannot export the column {name!r}: it holds dates, which ONNX cannot parse. "
                "Convert it to numbers, or leave it out, and fit again."
            )
        dtype = feature.get("dtype") or ("object" if categories else "float64")
        self.inputs.append(self.describe_tensor(name, dtype))
        types = self.onnx.TensorProto
        if not categories:
            column = self.add_node("Unsqueeze", self.add_node("Cast", name, to=types.DOUBLE), [1])
            values = self.add_node("Mul", column, np.eye(len(fill))[0])
            return self.add_node("Where", self.add_node("IsNaN", column), fill, values)
        if dtype == "object":
            keys = np.array(categories, object)
            # Splitting zero times trims the spaces, but gives no column if every text is empty.
            parts = self.add_node("StringSplit", name, maxsplit=0)
            self.nodes[-1].output.append(f"{parts}_counts")
            name = self.add_node(
                "Gather",
                self.add_node("Concat", parts, self.add_node("Unsqueeze", name, [1]), axis=1),
                np.int64(0),
                axis=1,
            )
        else:
            keys = np.array([c == "true" if dtype == "bool" else c for c in categories])
            keys = keys.astype(np.float64 if dtype == "float64" else np.int64)
            name = self.add_node(
                "Cast", name, to=self.onnx.helper.np_dtype_to_tensor_dtype(keys.dtype)
            )
        count = len(categories)
        indices = self.add_node(
            "LabelEncoder",
            name,
            domain="ai.onnx.ml",
            values_int64s=range(count),
            default_int64=count,
            keys_tensor=self.onnx.numpy_helper.from_array(keys),
        )
        return self.add_node(
            "Gather", np.vstack([feature.get("target_means") or np.eye(count), fill]), indices
        )
