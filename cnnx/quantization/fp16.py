"""Convert a float32 model to float16, except for nodes whose values are out of range."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import apply_replacements
from cnnx.graphs.provenance import get_layers
from cnnx.graphs.shape_inference import get_schema
from cnnx.graphs.values import get_attributes, get_constant, is_float32
from cnnx.passes.guards.editing import find_nodes
from cnnx.passes.ort_cuda.expand_recurrence import expand_recurrences
from cnnx.passes.rewriting import create_builder
from cnnx.quantization.calibration import Interval
from cnnx.quantization.op_support import is_data_movement

_FLOAT16, _FLOAT32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
_MAX_WEIGHT = float(np.finfo(np.float16).max)
_MAX_ACTIVATION = _MAX_WEIGHT / 4  # Unseen inputs may exceed the calibration range.
_MIN_NORMAL = float(np.finfo(np.float16).smallest_normal)

# Recurrent ops stay in float32: cuDNN would accumulate in float16, which compounds over the steps.
_MATMUL_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_TF32_SPLITTER = 2**13 + 1  # TF32 drops 13 of float32's mantissa bits.
# These ops run in float16 if an input does. Softmax, Exp, ReduceSum and other ops use float32.
_SAFE_OPS = {"Add", "Sub", "Mul", "Div", "Concat", "Split", "Resize", "Pad", "Erf", "Tanh"}
_SAFE_OPS |= {"Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "HardSigmoid", "HardSwish"}
_SAFE_OPS |= {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"}
_SAFE_OPS |= {"BatchNormalization", "LayerNormalization"}


class Fp16Scheme:
    """Build float16 variants of `model` that differ in the nodes left in float32."""

    def __init__(self, model: ir.Model, ranges: Mapping[str, Interval]):
        self._model, self._ranges = model, ranges

    def select_layers(self, excluded: Collection[str] = ()) -> list[ir.Node]:
        nodes = self._select_nodes(self._model.graph, excluded)
        return [node for node in nodes if not is_data_movement(node)]

    def find_out_of_range_nodes(self) -> list[ir.Node]:
        nodes = (node for node in self._model.graph if node.op_type in _MATMUL_OPS)
        return [n for n in nodes if is_float32(n.outputs[0]) and not self._can_convert(n)]

    def build_model(self, excluded: Collection[str]) -> ir.Model:
        return self._convert_model(excluded, _FLOAT16)

    def build_cpu_model(self, excluded: Collection[str]) -> ir.Model:
        """Round each float32 result to float16 as a GPU does; the CPU provider would skip that."""
        model = self._convert_model(excluded, _FLOAT32)
        if any(node.op_type.startswith("Conv") for node in self.select_layers(excluded)):
            _simulate_tf32(model, {str(node.name) for node in self._model.graph.all_nodes()})
        return model

    def _select_nodes(self, graph: ir.Graph, excluded: Collection[str]) -> list[ir.Node]:
        nodes: list[ir.Node] = []
        fp16_values: set[ir.Value | None] = set()
        for node in graph:
            is_safe = node.op_type in _SAFE_OPS or is_data_movement(node)
            is_eligible = node.op_type in _MATMUL_OPS or (is_safe and fp16_values & {*node.inputs})
            is_excluded = node.domain or node.name in excluded
            if is_eligible and not is_excluded and self._can_convert(node):
                nodes.append(node)
                fp16_values.update(node.outputs)
        return nodes

    def _can_convert(self, node: ir.Node) -> bool:
        inputs = [value for index in _get_data_indices(node) if (value := node.inputs[index])]
        return all(map(self._is_in_range, [*inputs, *(y for y in node.outputs if y.name)]))

    def _is_in_range(self, value: ir.Value) -> bool:
        if not is_float32(value):
            return False
        array, bounds = get_constant(value), self._ranges.get(str(value.name), np.inf)
        magnitude = np.abs(bounds if array is None else array).max(initial=0)
        limit = _MAX_ACTIVATION if array is None else _MAX_WEIGHT
        return bool(magnitude == 0 or _MIN_NORMAL <= magnitude <= limit)

    def _convert_model(self, excluded: Collection[str], compute_dtype: ir.DataType) -> ir.Model:
        model = self._model.clone()
        fp16_values: dict[ir.Value, ir.Value] = {}
        replacements = {}
        for node in self._select_nodes(model.graph, excluded):
            op, inputs = Builder(model.graph, get_layers(node), before=node), list(node.inputs)
            for index in _get_data_indices(node):
                if (value := inputs[index]) is not None:
                    if value not in fp16_values:
                        fp16_values[value] = op.cast(value, _FLOAT16)
                    inputs[index] = op.cast(fp16_values[value], compute_dtype)
            attributes = get_attributes(node)
            outputs = op.call(node.op_type, *inputs, outputs=len(node.outputs), **attributes)
            for old, new in zip(node.outputs, outputs, strict=True):
                fp16_values[old] = op.cast(new, _FLOAT16)
                replacements[old] = op.cast(fp16_values[old], _FLOAT32), op
        apply_replacements(model, replacements)
        return model


def _simulate_tf32(model: ir.Model, original_names: Collection[str]) -> None:
    """Round the factors of float32 layers: tensor cores for a float16 Conv imply TF32 for those."""
    converted = {node for node in model.graph if node.name not in original_names}
    expand_recurrences(model, lambda node: True)
    for node in find_nodes(model, *_MATMUL_OPS, "Einsum"):
        if node not in converted and is_float32(node.outputs[0]):
            op = create_builder(node)
            for index, x in enumerate(node.inputs[:2]):
                scaled = op.Mul(x, _TF32_SPLITTER)  # Veltkamp's splitting.
                node.replace_input_with(index, op.Sub(scaled, op.Sub(scaled, x)))


def _get_data_indices(node: ir.Node) -> list[int]:
    """Return the indices of the inputs that share the type constraint of the first output."""
    schema = get_schema(node.op_type)
    types, output_type = [formal.type_str for formal in schema.inputs], schema.outputs[0].type_str
    return [i for i in range(len(node.inputs)) if types[min(i, len(types) - 1)] == output_type]
