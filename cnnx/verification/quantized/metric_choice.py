"""Select the metric of an unlabeled output: top-1 only if the graph indicates a classifier.

On a regression output, top-1 agreement would accept any error that preserves the argmax.
"""

from collections.abc import Sequence

import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.op_traits import QUANTIZATION_OPS, REARRANGING_OPS
from cnnx.graphs.sorted_outputs import find_sorting_topk
from cnnx.graphs.values import get_producer, is_float
from cnnx.messages import format_option
from cnnx.options import MetricOption
from cnnx.verification.quantized.accuracy_metrics import Metric, MetricConfig

_TRANSPARENT_OPS = REARRANGING_OPS | QUANTIZATION_OPS
_SOFTMAX_OPS = ("Softmax", "LogSoftmax")
# These ops can produce either a classifier's logits or a regression output.
_LINEAR_OPS = ["Gemm", "MatMul", "Add", "Conv", "GlobalAveragePool", "AveragePool", "ReduceMean"]
_LINEAR_OPS += ["QLinearConv", "QLinearMatMul"]


def select_metric(
    output: ir.Value, sample_shape: Sequence[int | str], option: MetricOption
) -> MetricConfig | None:
    """Return None if `output` could be logits or a regression, and `option` is "auto"."""
    if output.dtype is not None and not is_float(output):
        return MetricConfig(Metric.EQUALITY)
    value, threshold = _skip_transparent_ops(output), 0.5 if is_sigmoid(output) else 0.0
    axes = [size for size in sample_shape if size != 1]
    if option is MetricOption.RELATIVE or find_sorting_topk(output) is not None:
        is_top1 = False
    elif option is MetricOption.TOP1:
        is_top1 = True
    elif len(axes) != 1 or 0 in axes:
        is_top1 = not axes and get_producer(value, "Sigmoid") is not None
    else:
        assert value is not None
        feeds_softmax = any(node.op_type in _SOFTMAX_OPS for node in value.consumers())
        is_top1 = feeds_softmax or get_producer(value, *_SOFTMAX_OPS) is not None
        if not is_top1 and get_producer(value, *_LINEAR_OPS):
            return None
    return MetricConfig(Metric.AGREEMENT if is_top1 else Metric.RELATIVE, threshold)


def is_sigmoid(output: ir.Value) -> bool:
    return get_producer(_skip_transparent_ops(output), "Sigmoid", "HardSigmoid") is not None


def is_softmax(output: ir.Value) -> bool:
    return get_producer(_skip_transparent_ops(output), *_SOFTMAX_OPS) is not None


def _skip_transparent_ops(value: ir.Value | None) -> ir.Value | None:
    while node := get_producer(value, *_TRANSPARENT_OPS):
        value = node.inputs[0]
    return value


def create_ambiguity_error(output_name: str) -> CnnxError:
    return CnnxError(
        f"Output {output_name!r} could be class scores or a regression, which need different "
        f"accuracy metrics. Pass {format_option('metric', 'top1')} for class scores, or "
        f"{format_option('metric', 'relative')} for other values."
    )
