"""Compute in a wider or narrower dtype where onnxruntime has no kernel."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attributes
from cnnx.passes.rewriting import create_builder

_T = ir.DataType

_DTYPE_AGNOSTIC_OPS = set(
    """Cast Compress Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity
    If Loop Reshape ReverseSequence Shape Size Slice Split Squeeze Tile Transpose Unsqueeze
    BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor And Or Not Xor
    DequantizeLinear QuantizeLinear MatMulInteger""".split()  # noqa: SIM905
)
# The ops that have a float64 kernel on the CPU since onnxruntime 1.20.
_FLOAT64_OPS = set(
    """Abs Add ArgMax ArgMin BatchNormalization Ceil Clip CumSum DFT DepthToSpace Div
    Einsum Equal Exp Floor Gemm Greater GreaterOrEqual IsInf IsNaN LayerNormalization Less
    LessOrEqual Log LogSoftmax MatMul Max MaxPool Min Mod Mul Neg Pad Pow Range Reciprocal ReduceL1
    ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Relu Round ScatterElements ScatterND Sigmoid Sign Sin Softmax SpaceToDepth Sqrt Sub Sum Tanh
    TopK Trilu Unique Where""".split()  # noqa: SIM905
)
_WIDER_DTYPES = {
    **dict.fromkeys((_T.INT8, _T.UINT8, _T.INT16, _T.UINT16), _T.INT32),
    _T.UINT32: _T.INT64,
}


def promote_integer(op: Builder, x: ir.Value) -> ir.Value:
    """Cast `x` to a wider dtype if it is a small integer, on which some ONNX ops are undefined."""
    return op.cast(x, _WIDER_DTYPES[x.dtype]) if x.dtype in _WIDER_DTYPES else x


def legalize_dtypes(model: ir.Model) -> set[str]:
    """Cast around each node that has no kernel for its dtype. Return the ops that lose float64."""
    narrowed = set()
    for node in list(model.graph.all_nodes()):
        if node.op_type in _DTYPE_AGNOSTIC_OPS:
            continue
        substitutes = dict(_WIDER_DTYPES)
        if node.op_type not in _FLOAT64_OPS:
            substitutes[_T.DOUBLE] = _T.FLOAT
        if node.op_type in ("Trilu", "Unique"):
            substitutes |= dict.fromkeys((*_WIDER_DTYPES, _T.INT32), _T.INT64)
        if _substitute_dtype(node, substitutes) == _T.DOUBLE:
            narrowed.add(node.op_type)
    return narrowed


def _substitute_dtype(node: ir.Node, substitutes: dict[_T, _T]) -> ir.DataType | None:
    """Cast inputs of the first dtype in `substitutes`, cast outputs back, and return that dtype."""
    dtype = next((v.dtype for v in node.inputs if v and v.dtype in substitutes), None)
    if dtype is None or node.graph is None:
        return None
    op = create_builder(node)
    inputs = [op.cast(v, substitutes[dtype]) if v and v.dtype == dtype else v for v in node.inputs]
    results = op.call(node.op_type, *inputs, outputs=len(node.outputs), **get_attributes(node))
    for old, new in zip(node.outputs, results, strict=True):
        restored = op.cast(new, old.dtype)
        restored.shape = old.shape
        restored.meta.update(old.meta)
        old.replace_all_uses_with(restored, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
    return dtype
