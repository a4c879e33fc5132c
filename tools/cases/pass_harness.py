"""Build a small ONNX graph, optimize the graph, and check that its outputs are unchanged."""

import numpy as np
import onnx
import onnx_ir as ir

from cnnx import reference
from cnnx.graphs import IR_VERSION, OPSET
from cnnx.graphs.builder import Builder
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.finalize_names import finalize_model
from cnnx.runtime import Session
from cnnx.targets import X86


def create_graph(shape) -> tuple[Builder, ir.Value]:
    x = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(shape))
    return Builder(ir.Graph([x], [], nodes=[], opset_imports={"": OPSET}), ["layer"]), x


def add_input(op: Builder, shape) -> ir.Value:
    value = ir.Value(name="z", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(shape))
    op.graph.inputs.append(value)
    return value


def optimize_and_check_outputs(op: Builder, results: list[ir.Value], *input_shapes) -> ir.Model:
    """Return the optimized model, after comparing it with the unoptimized model in float64.

    `input_shapes` has one list for each graph input, with that input's shape in each run.
    """
    op.graph.outputs.extend(map(op.Identity, results))
    unoptimized = ir.Model(op.graph, ir_version=IR_VERSION)
    model = X86.optimize(unoptimized)
    finalize_model(model, [f"y{index}" for index in range(len(results))], {})
    content = serialize_model(model)
    onnx.checker.check_model(content, full_check=True)
    session = Session(content, threads=1)
    for shapes in zip(*input_shapes, strict=True):
        rng = np.random.default_rng(0)
        feeds = {
            value.name: rng.normal(0, 3, shape).astype("float32")
            for value, shape in zip(op.graph.inputs, shapes, strict=True)
        }
        expected = reference.run(unoptimized, feeds).values()
        # Folded weights are rounded to float32, and onnxruntime computes in float32.
        _assert_outputs_close(reference.run(model, feeds).values(), expected, 2e-6, "reference")
        _assert_outputs_close(session.run(feeds).values(), expected, 1e-4, "onnxruntime")
    return model


def _assert_outputs_close(actual_outputs, expected_outputs, tolerance, label):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert actual.shape == expected.shape, f"{label}: {actual.shape}, expected {expected.shape}"
        atol = tolerance * abs(expected).max()
        np.testing.assert_allclose(actual, expected, 0, atol, err_msg=label)
