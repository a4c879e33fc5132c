"""A k x k MaxPool with stride 1 equals a k x 1 MaxPool followed by a 1 x k MaxPool.

That takes 2k comparisons per output instead of k^2, as in a detector's spatial pyramid pooling.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import is_strided
from cnnx.graphs.values import get_attribute, get_input
from cnnx.passes.rewriting import Rule

_MIN_KERNEL_SIZE = 5


def _decompose_max_pool(op: Builder, pool: ir.Node) -> ir.Value | None:
    kernel, pads = get_attribute(pool, "kernel_shape"), get_attribute(pool, "pads", [0] * 4)
    if len(kernel) != 2 or min(kernel) < _MIN_KERNEL_SIZE or is_strided(pool):
        return None
    if "auto_pad" in pool.attributes or max(get_attribute(pool, "dilations", [1])) > 1:
        return None
    y = get_input(pool, 0)
    for mask in np.eye(2, dtype="int64"):
        y = op.MaxPool(y, kernel_shape=np.where(mask, kernel, 1), pads=np.tile(mask, 2) * pads)
    return y


RULE = Rule(("MaxPool",), _decompose_max_pool)
