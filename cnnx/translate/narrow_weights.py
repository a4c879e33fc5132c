"""Replace float32 constants with the narrower arrays from which the source computed them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import replace_value
from cnnx.graphs.provenance import get_layers
from cnnx.sources.narrow_weights import NarrowWeight, WeightKey, compute_weight_key


def restore_narrow_weights(model: ir.Model, weights: Mapping[WeightKey, NarrowWeight]) -> None:
    for graph in list(model.graphs()) if weights else ():
        for value in list(graph.initializers.values()):
            consumers = value.consumers()
            if value.const_value is None or value.dtype != ir.DataType.FLOAT or not consumers:
                continue
            if (weight := weights.get(compute_weight_key(value.const_value.numpy()))) is not None:
                op = Builder(graph, get_layers(consumers[0]), before=graph[0])
                replace_value(value, _emit_dequantization(op, weight), op)


def _emit_dequantization(op: Builder, weight: NarrowWeight) -> ir.Value:
    x = op.Cast(op.constant(weight.stored), to=ir.DataType.FLOAT)
    if (weight.scale, weight.offset) == (1, 0):
        return x
    zero_point = -weight.offset / weight.scale if weight.scale else np.nan
    # Subtracting an integer is exact, so a zero stays zero and a small weight keeps its precision.
    if abs(zero_point - np.rint(zero_point)) < 1e-9:
        return op.Mul(op.Sub(x, float(np.rint(zero_point))), weight.scale)
    return op.Add(op.Mul(x, weight.scale), weight.offset)
