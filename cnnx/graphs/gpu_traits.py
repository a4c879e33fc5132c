"""The properties of a graph that determine how a GPU session must be configured."""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from cnnx.graphs.data_flow import find_dependent_values
from cnnx.graphs.values import get_optional_input, get_subgraphs

_CUDNN_OPS = ("Conv", "ConvTranspose", "BatchNormalization", "LSTM", "GRU", "RNN")
# A replay would repeat the output sizes or the random draws of the captured call.
_UNREPLAYABLE_OPS = {"NonZero", "Compress", "Unique", "NonMaxSuppression", "Multinomial"}
_UNREPLAYABLE_OPS |= {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_UNREPLAYABLE_OPS |= {"Bernoulli"}
# By op type, the inputs that a CUDA kernel reads on the host. A replay would not read them again.
_HOST_INPUTS: dict[str, range] = {"Range": range(3), "ConstantOfShape": range(1)}
_HOST_INPUTS |= dict.fromkeys(("LSTM", "GRU", "RNN"), range(4, 5))
_HOST_INPUTS |= dict.fromkeys(
    """Reshape Expand Tile Pad Slice Split Resize Squeeze Unsqueeze TopK OneHot CumSum Trilu Clip
    Dropout ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceSumSquare""".split(),  # noqa: SIM905
    range(1, 5),
)


@dataclass(frozen=True)
class GpuTraits:
    needs_cudnn: bool = False
    has_float16_conv: bool = False
    is_replayable: bool = False  # Equal input shapes imply the same sequence of kernel launches.

    @classmethod
    def from_model(cls, model: ir.Model) -> Self:
        nodes = list(model.graph.all_nodes())
        needs_cudnn = any(node.op_type in _CUDNN_OPS for node in nodes)
        return cls(needs_cudnn, any(map(_is_float16_conv, nodes)), _is_replayable(model.graph))


def _is_float16_conv(node: ir.Node) -> bool:
    is_conv = node.op_type in ("Conv", "ConvTranspose")
    return is_conv and any(x and x.dtype == ir.DataType.FLOAT16 for x in node.inputs)


def _is_replayable(graph: ir.Graph) -> bool:
    dependent = find_dependent_values(graph, graph.inputs)
    for node in graph:
        if node.domain or node.op_type in _UNREPLAYABLE_OPS or get_subgraphs(node):
            return False
        host_inputs = (get_optional_input(node, i) for i in _HOST_INPUTS.get(node.op_type, ()))
        if not dependent.isdisjoint(host_inputs):
            return False
    return True
