"""Represent a TFLite flatbuffer as Python objects, and edit the model that LiteRT runs."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from cnnx.errors import CnnxError
from cnnx.quantization_parameters import QuantizationParameters
from cnnx.sources.tflite.weight_decoding import densify_values, unpack_integers

OMITTED_INPUT = -1  # The tensor index of an omitted optional input.
CUSTOM_PREFIX = "the custom op "  # In an operator type, it precedes the custom code.
# For each control flow operator, the options that hold the indices of the subgraphs it calls.
CALL_OPTIONS = {
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
    "STABLEHLO_COMPOSITE": ("decompositionSubgraphIndex",),
    "CALL_ONCE": ("initSubgraphIndex",),
}
# For each single-step operator, the positions of the inputs that it updates for the next call.
STATE_INPUTS = {"LSTM": (18, 19), "RNN": (4,), "SVDF": (4,)}
RESOURCE_OPERATORS = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")


class ResourceKey(NamedTuple):
    """Identifies a resource variable in all subgraphs."""

    container: bytes
    name: bytes


def get_enum_names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_OPERATORS, _TYPES = get_enum_names(schema.BuiltinOperator), get_enum_names(schema.TensorType)
_SUPPORTED_TYPES = {"FLOAT16", "FLOAT32", "FLOAT64", "BOOL", "INT8", "INT16", "INT32", "INT64"}
_SUPPORTED_TYPES |= {"UINT8", "UINT16", "UINT32", "UINT64", "COMPLEX64"}
# For each packed type: the bit count, and the type of the unpacked values.
_PACKED_TYPES = {"INT4": (4, "INT8"), "UINT4": (4, "UINT8"), "INT2": (2, "INT8")}


@dataclass(frozen=True, eq=False)
class TfliteTensor:
    raw: Any
    buffers: Sequence[Any]
    graph_tensors: Sequence[Any]  # These hold the scales of a blockwise quantized tensor.

    @cached_property
    def name(self) -> str:
        """The first of the names that the converter joins with semicolons when it fuses ops."""
        return (self.raw.name or b"tensor").decode(errors="replace").split(";")[0]

    @property
    def dtype(self) -> np.dtype:
        type_name = _TYPES.get(self.raw.type, "unknown")
        type_name = _PACKED_TYPES[type_name][1] if type_name in _PACKED_TYPES else type_name
        if type_name not in _SUPPORTED_TYPES:
            raise CnnxError(
                f"The tensor {self.name!r} has the type {type_name.lower()}, which cnnx cannot "
                "translate. Export the source model of the TFLite file."
            )
        return np.dtype(type_name.lower())

    @property
    def shape(self) -> list[int | None]:
        sizes = to_int_list(self.raw.shapeSignature) or to_int_list(self.raw.shape)
        return [None if size < 0 else size for size in sizes]

    @cached_property
    def quantization(self) -> QuantizationParameters | None:
        raw = self.raw.quantization
        if raw is None or raw.scale is None or not len(raw.scale) or self.dtype.kind not in "iu":
            return None
        scale = np.asarray(raw.scale, "float32")
        zero_point = np.resize(to_int_list(raw.zeroPoint) or 0, scale.shape).astype(self.dtype)
        if scale.size == 1:
            return QuantizationParameters(scale.reshape(()), zero_point.reshape(()))
        # Old converters store the kernel's quantized dimension for its one-dimensional bias.
        axis = raw.quantizedDimension if len(self.shape) > 1 else 0
        return QuantizationParameters(scale, zero_point, axis)

    @property
    def is_constant(self) -> bool:
        data = self.buffers[self.raw.buffer].data
        has_data = data is not None and len(data) > 0
        return has_data or 0 in self.shape or self.raw.sparsity is not None

    @property
    def is_resource(self) -> bool:
        return self.raw.type == schema.TensorType.RESOURCE

    @property
    def is_plain_int8(self) -> bool:
        is_dense = self.raw.sparsity is None and self.block_scales is None
        return is_dense and self.raw.type == schema.TensorType.INT8

    @property
    def bit_count(self) -> int:
        packed = _PACKED_TYPES.get(_TYPES.get(self.raw.type, ""))
        return packed[0] if packed else 8 * self.dtype.itemsize

    @property
    def block_scales(self) -> np.ndarray | None:
        """The scale of each block of consecutive values, if the tensor is quantized blockwise."""
        details = self.raw.quantization and self.raw.quantization.details
        if not isinstance(details, schema.BlockwiseQuantizationT):
            return None
        return TfliteTensor(self.graph_tensors[details.scales], self.buffers, ()).constant

    @cached_property
    def constant(self) -> np.ndarray:
        """The dense, unpacked values."""
        data, shape = self.buffers[self.raw.buffer].data, to_int_list(self.raw.shape)
        data = b"" if data is None else data
        if self.bit_count < 8:
            values = unpack_integers(data, self.bit_count, self.dtype)[: math.prod(shape)]
        else:
            values = np.frombuffer(data, self.dtype)
        if self.raw.sparsity is not None:
            return densify_values(values, self.raw.sparsity, shape)
        return values.reshape(shape)


@dataclass(frozen=True, eq=False)
class TfliteOperator:
    raw: Any
    op_type: str
    inputs: list[int]
    outputs: list[int]

    @property
    def callees(self) -> list[int]:
        options = self.raw.builtinOptions or self.raw.builtinOptions2
        return [getattr(options, name) for name in CALL_OPTIONS.get(self.op_type, ())]

    @property
    def state_inputs(self) -> list[int]:
        return [self.inputs[position] for position in STATE_INPUTS.get(self.op_type, ())]


class TfliteSubgraph:
    def __init__(self, model: Any, index: int):
        self.raw = model.subgraphs[index]
        self.tensors = [
            TfliteTensor(raw, model.buffers, self.raw.tensors) for raw in self.raw.tensors or ()
        ]
        self.inputs, self.outputs = to_int_list(self.raw.inputs), to_int_list(self.raw.outputs)
        self.operators = [_parse_operator(model, raw) for raw in self.raw.operators or ()]
        self.resource_keys = {  # By the index of the handle tensor.
            op.outputs[0]: ResourceKey(options.container or b"", options.sharedName or b"")
            for op in self.operators
            if op.op_type == "VAR_HANDLE" and (options := op.raw.builtinOptions)
        }
        self.stateful_calls: set[TfliteOperator] = set()  # Their subgraphs access a resource.

    def get_layer_name(self, operator: TfliteOperator) -> str:
        return self.tensors[operator.outputs[0]].name if operator.outputs else operator.op_type

    def add_tensor(self, shape: Sequence[int], dtype: np.dtype | str, **fields: Any) -> int:
        """Append a tensor to `raw`, and return its index."""
        tensor_type = getattr(schema.TensorType, str(dtype).upper())
        self.raw.tensors.append(schema.TensorT(shape=list(shape), type=tensor_type, **fields))
        return len(self.raw.tensors) - 1

    def find_operators(
        self, inputs: Iterable[int], outputs: Iterable[int], omits_unread_writes: bool = False
    ) -> list[TfliteOperator]:
        """Return the operators that compute `outputs` from `inputs`, and those with side effects.

        `omits_unread_writes` omits the assignments of variables that none of those operators reads.
        """
        stops, outputs = set(inputs), set(outputs)
        calls = [operator for operator in self.operators if operator in self.stateful_calls]
        writes = [operator for operator in self.operators if operator.op_type == "ASSIGN_VARIABLE"]
        if not omits_unread_writes or any(call.op_type != "CALL_ONCE" for call in calls):
            return self._find_dependencies(stops, outputs, {*calls, *writes})
        roots = set(calls)
        while True:
            operators = self._find_dependencies(stops, outputs, roots)
            keys = {self.resource_keys.get(index) for op in operators for index in op.outputs}
            read = {write for write in writes if self.resource_keys.get(write.inputs[0]) in keys}
            if read <= roots:
                return operators
            roots |= read

    def _find_dependencies(
        self, stops: set[int], outputs: set[int], roots: set[TfliteOperator]
    ) -> list[TfliteOperator]:
        """Return `roots` and the operators that they and `outputs` need, in execution order."""
        required, operators = outputs - stops, []
        for operator in reversed(self.operators):
            if operator in roots or required.intersection(operator.outputs + operator.state_inputs):
                operators.append(operator)
                required |= set(operator.inputs) - stops
        return operators[::-1]


class TfliteModel:
    def __init__(self, content: bytes):
        self.raw = flatbuffer_utils.read_model_from_bytearray(content)
        self._content: bytes | None = content
        self.subgraphs = self._parse_subgraphs()

    def to_bytes(self) -> bytes:
        return self._content or flatbuffer_utils.convert_object_to_bytearray(self.raw)

    def extract_subgraph(self, index: int, inputs: list[int], outputs: list[int]) -> None:
        """Replace the main subgraph by subgraph `index`, pruned to `inputs` and `outputs`."""
        graph = self.subgraphs[index]
        if (index, inputs, outputs) == (0, graph.inputs, graph.outputs):
            return
        pruned = copy.copy(graph.raw)
        operators = graph.find_operators(inputs, outputs, omits_unread_writes=True)
        pruned.operators = [operator.raw for operator in operators]
        pruned.inputs, pruned.outputs = inputs, outputs
        self.raw.subgraphs[0], self.raw.signatureDefs = pruned, None
        self.reload_subgraphs()

    def clear_subgraphs_except(self, indices: set[int]) -> None:
        """LiteRT initializes the operators of every subgraph, including those that never run."""
        cleared_indices = set(range(len(self.subgraphs))) - indices
        for index in cleared_indices:
            self.raw.subgraphs[index] = empty_subgraph = schema.SubGraphT()
            empty_subgraph.tensors = []
        if cleared_indices:
            self.raw.signatureDefs = None
            self.reload_subgraphs()

    def create_operator(
        self, op_type: str, inputs: list[int], outputs: list[int], version: int = 1
    ) -> Any:
        """Return a raw builtin operator, which the caller inserts into a subgraph."""
        number = getattr(schema.BuiltinOperator, op_type)
        legacy_number = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        self.raw.operatorCodes.append(schema.OperatorCodeT(legacy_number, None, version, number))
        return schema.OperatorT(len(self.raw.operatorCodes) - 1, inputs, outputs)

    def reload_subgraphs(self) -> None:
        self._content, self.subgraphs = None, self._parse_subgraphs()

    def _parse_subgraphs(self) -> list[TfliteSubgraph]:
        graphs = [TfliteSubgraph(self.raw, index) for index in range(len(self.raw.subgraphs))]
        stateful = {
            index
            for index, graph in enumerate(graphs)
            if any(operator.op_type in RESOURCE_OPERATORS for operator in graph.operators)
        }
        for graph in graphs if stateful else ():
            graph.stateful_calls = {
                operator
                for operator in graph.operators
                if stateful & find_reachable_subgraphs(graphs, operator.callees)
            }
        return graphs


def find_reachable_subgraphs(graphs: Sequence[TfliteSubgraph], roots: Iterable[int]) -> set[int]:
    indices = list(roots)
    for index in indices:
        for operator in graphs[index].operators:
            indices += [callee for callee in operator.callees if callee not in indices]
    return set(indices)


def to_int_list(vector: Any) -> list[int]:
    return [] if vector is None else list(map(int, vector))


def _parse_operator(model: Any, raw: Any) -> TfliteOperator:
    code = model.operatorCodes[raw.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    op_type = _OPERATORS.get(number, f"operator {number}")
    if number == schema.BuiltinOperator.CUSTOM:
        op_type = CUSTOM_PREFIX + (code.customCode or b"").decode(errors="replace")
    if op_type == "LSTM" and raw.builtinOptions and raw.builtinOptions.kernelType:
        op_type = "LSTM with the BASIC kernel"  # It has other inputs and outputs.
    return TfliteOperator(raw, op_type, to_int_list(raw.inputs), to_int_list(raw.outputs))
