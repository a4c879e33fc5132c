"""Match (x - mean) / sqrt(variance + epsilon) * gamma + beta, over any axes."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import pattern

from cnnx.graphs.values import (
    get_attribute,
    get_constant,
    get_dims,
    get_integers,
    get_optional_input,
    get_producer,
    get_scalar,
    is_float32,
    sole_producer,
)
from cnnx.passes.matchers.arithmetic import match_affine


class NormalizationMatch(NamedTuple):
    x: ir.Value
    axes: tuple[int, ...]  # Sorted and nonnegative.
    gamma: np.ndarray
    beta: np.ndarray
    epsilon: float


def _build_rsqrt(op: Any, x: Any, axes: Any, epsilon: Any) -> Any:
    centered = op.Sub(x, op.ReduceMean(x, axes, _outputs=["mean"]))
    variance = op.ReduceMean(op.Mul(centered, centered), pattern.ANY_VALUE, _outputs=["variance"])
    return op.Reciprocal(op.Sqrt(op.Add(variance, epsilon)))


def _build_corrected_rsqrt(op: Any, x: Any, axes: Any, epsilon: Any, zero: Any) -> Any:
    """`tf.nn.moments` also subtracts the squared mean of the centered values, which is zero."""
    centered = op.Sub(x, op.ReduceMean(x, axes, _outputs=["mean"]))
    variance = op.ReduceMean(op.Mul(centered, centered), pattern.ANY_VALUE, _outputs=["variance"])
    residue = op.ReduceMean(centered, pattern.ANY_VALUE, _outputs=["residue"])
    corrected = op.Max(op.Sub(variance, op.Mul(residue, residue)), zero)
    return op.Reciprocal(op.Sqrt(op.Add(corrected, epsilon)))


def _build_scale_shift(op: Any, x: Any, mean: Any, factor: Any, beta: Any) -> Any:
    """Build the pattern of `tf.nn.batch_normalization`, which Keras 2 uses."""
    return op.Add(op.Mul(x, factor), op.Sub(beta, op.Mul(mean, factor)))


def _build_centered(op: Any, x: Any, mean: Any, factor: Any) -> Any:
    return op.Mul(op.Sub(x, mean), factor)


_RSQRT_PATTERNS = [pattern.Pattern(_build_rsqrt), pattern.Pattern(_build_corrected_rsqrt)]
_PATTERNS = {"Add": pattern.Pattern(_build_scale_shift), "Mul": pattern.Pattern(_build_centered)}


def _match_pattern(template: pattern.Pattern, node: ir.Node | None) -> Any:
    graph: Any = node and node.graph
    match = node and template.match(None, graph, node, check_nodes_are_removable=False)  # type: ignore[arg-type]
    return match.bindings if match else None


def match_normalization(node: ir.Node | None) -> NormalizationMatch | None:
    """Match the float32 normalization whose last node is `node`, an Add or a Mul."""
    if node is None:
        return None
    step = match_affine(node) if node.op_type == "Add" else None  # Keras 3 adds beta last.
    unshifted = step and match_normalization(sole_producer(step.base, "Mul"))
    if step and unshifted and get_dims(unshifted.x) == get_dims(node.outputs[0]):
        return unshifted._replace(beta=step.shift)
    if not get_producer(node.inputs[0], "Sub", "Mul"):
        return None
    if not (outer := _match_pattern(_PATTERNS[node.op_type], node)):
        return None
    x, factor, gamma = outer["x"], outer["factor"], np.ones(())
    if (scaling := get_producer(factor, "Mul")) and (step := match_affine(scaling)):
        factor, gamma = step.base, step.scale
    root = get_producer(factor, "Reciprocal")
    inner = next(filter(None, (_match_pattern(rsqrt, root) for rsqrt in _RSQRT_PATTERNS)), None)
    if not inner or inner["x"] is not x or inner["mean"] is not outer["mean"]:
        return None
    if "zero" in inner and get_scalar(inner["zero"]) != 0:
        return None
    epsilon = get_scalar(inner["epsilon"])
    beta = get_constant(outer["beta"]) if "beta" in outer else np.zeros(())
    means = [inner[name].producer() for name in ("mean", "variance", "residue") if name in inner]
    axes = _get_common_axes(x, means)
    if not axes or epsilon is None or beta is None or get_dims(x) != get_dims(node.outputs[0]):
        return None
    return NormalizationMatch(x, axes, gamma, beta, epsilon) if is_float32(x) else None


def _get_common_axes(x: ir.Value, means: list[ir.Node]) -> tuple[int, ...] | None:
    shape = get_dims(x)
    if not shape or not all(get_attribute(mean, "keepdims", 1) for mean in means):
        return None
    axis_lists = (get_integers(get_optional_input(mean, 1)) or () for mean in means)
    distinct = {tuple(sorted(axis % len(shape) for axis in axes)) for axes in axis_lists}
    return distinct.pop() if len(distinct) == 1 else None
