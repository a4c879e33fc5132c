"""MaxPool(f(x)) = f(MaxPool(x)) for an increasing f, which then processes fewer elements.

The rule applies only to expensive activations that onnxruntime cannot fuse into a Conv.
"""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import is_strided
from cnnx.graphs.values import get_attributes, get_input, sole_producer
from cnnx.passes.rewriting import Rule


def _sink_activation(op: Builder, pool: ir.Node) -> ir.Value | None:
    activation = sole_producer(pool.inputs[0], "Elu", "Selu", "Softplus")
    if activation is None or not is_strided(pool):
        return None
    attributes = get_attributes(activation)
    if min(attributes.values(), default=0) < 0:
        return None
    pooled = op.MaxPool(get_input(activation, 0), **get_attributes(pool))
    return op.call(activation.op_type, pooled, **attributes)


RULE = Rule(("MaxPool",), _sink_activation)
