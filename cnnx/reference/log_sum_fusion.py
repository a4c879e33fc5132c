"""Fuse Log(ReduceSum(x)) so that the result is rounded once, as in a fused multiply-add."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.reference.ops.reduction import ReduceLogSum


class _SumWithLog(np.ndarray):
    """A sum with its precomputed logarithm. A derived array, as from an intercept, has none."""

    logarithm: np.ndarray | None = None


def fuse_log_sum(
    node: ir.Node, kernel: Callable[..., Any], attributes: dict[str, Any]
) -> Callable[..., Any]:
    """Wrap `kernel` if `node` may be part of a ReduceSum-Log pair; else return `kernel`."""

    def compute_sum(*inputs: Any) -> np.ndarray:
        result = np.asarray(kernel(*inputs)).view(_SumWithLog)
        result.logarithm = ReduceLogSum(*inputs, **attributes)
        return result

    def compute_log(x: np.ndarray) -> np.ndarray:
        logarithm = x.logarithm if isinstance(x, _SumWithLog) else None
        return kernel(np.asarray(x)) if logarithm is None else logarithm

    if node.op_type == "ReduceSum" and not node.outputs[0].is_graph_output():
        return compute_sum if [user.op_type for user in node.successors()] == ["Log"] else kernel
    return compute_log if node.op_type == "Log" else kernel
