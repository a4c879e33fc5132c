"""Tests of constant folding, no-op removal and shape folding."""

import numpy as np
import pytest

from tests.passes.graph_builder import (
    draw_weights,
    get_optimized_ops,
)


def test_folds_arithmetic_on_weights():
    def build(op, x):
        a, b = op.Split(op.Sqrt(op.constant(draw_weights(10))), num_outputs=2, outputs=2)
        return op.Max(x, op.Mul(a, b))

    assert get_optimized_ops(build) == "Max"


def test_does_not_fold_large_broadcast():
    ops = get_optimized_ops(lambda op, x: op.Max(x, op.Expand(1.0, [200, 200])), ("n", 1, 1))
    assert ops == "Expand Max"


def test_removes_no_ops():
    def build(op, x):
        y = op.Pad(op.Concat(op.Mul(op.Add(op.Sin(x), 0), 1), axis=1), [0] * 8)
        return op.Tile(op.Cast(op.Reshape(y, op.Shape(x)), to=1), [1] * 4)

    assert get_optimized_ops(build) == "Sin"


@pytest.mark.parametrize(
    ("op_type", "operand"), [("Add", 1e-8), ("Mul", 1.000005), ("Add", np.zeros((2, 1, 1, 1, 1)))]
)
def test_keeps_near_identity_arithmetic(op_type, operand):
    assert get_optimized_ops(lambda op, x: op.call(op_type, x, operand)) == op_type


def test_folds_computed_reshape_target():
    def build(op, x):
        rest = op.Mul(op.Shape(x, start=2, end=3), op.Shape(x, start=3))
        return op.Reshape(x, op.Concat(op.Shape(x, end=2), rest, axis=0))

    assert get_optimized_ops(build, (2, 4, "h", "w")) == "Reshape"
    # The constant target [0, 4, -1] would be ambiguous for an empty batch.
    assert "Concat" in get_optimized_ops(build, ("n", 4, "h", "w"))


def test_keeps_reshape_target_with_two_permuted_dynamic_sizes():
    swapped = get_optimized_ops(
        lambda op, x: op.Reshape(x, op.Gather(op.Shape(x), [1, 0])), ("n", "m")
    )
    assert swapped == "Shape Gather Reshape"
