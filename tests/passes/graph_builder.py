"""Helpers that build and optimize small graphs for the pass tests."""

import numpy as np

from tools.cases.pass_harness import create_graph, optimize_and_check_outputs

NCHW_SHAPE, NHWC_SHAPE = ("n", 4, 6, 5), ("n", 6, 5, 4)
TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def draw_weights(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1.5, shape).astype("float32")


def add_conv(op, x, **attributes):
    return op.Conv(x, draw_weights(4, 4, 3, 3) - 1, **attributes)


def build_optimized_model(build, shape):
    """`build(op, x)` returns an output or a list of outputs. Dynamic axes run at two sizes."""
    op, x = create_graph(shape)
    results = build(op, x)
    shapes = [[n if isinstance(n, int) else k + i for i, n in enumerate(shape)] for k in (3, 4)]
    outputs = results if isinstance(results, list) else [results]
    return optimize_and_check_outputs(op, outputs, shapes)


def get_optimized_ops(build, shape=NCHW_SHAPE):
    return " ".join(node.op_type for node in build_optimized_model(build, shape).graph)
