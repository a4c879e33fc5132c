"""Small random channels-first graphs, and checks that a rewrite preserves their outputs."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from cnnx import reference
from cnnx.graphs import IR_VERSION, OPSET
from cnnx.graphs.builder import Builder
from cnnx.graphs.data_flow import find_dependent_values
from cnnx.onnx_io.serialization import serialize_model
from cnnx.targets import X86

SEEDS = range(12)


class NetworkBuilder:
    def __init__(self, seed, *shape):
        self.rng = np.random.default_rng(seed)
        self.shape = shape
        self.x = ir.val("x", ir.DataType.FLOAT, ["batch", *shape])
        self.graph = ir.Graph([self.x], [], nodes=[], opset_imports={"": OPSET}, name="test")
        self.op = Builder(self.graph, ["layer"])

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def add_conv(self, x, filters, kernel, group=1, **attributes):
        kernel = [kernel] * (len(x.shape) - 2) if isinstance(kernel, int) else kernel
        weights = self.rng.normal(size=(filters, x.shape[1] // group, *kernel))
        weights /= np.sqrt(weights[0].size)
        attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
        return self.op.Conv(x, weights, self.rng.normal(size=filters), group=group, **attributes)

    def build_model(self, *outputs):
        for index, value in enumerate(outputs):
            self.graph.outputs.append(self.op.Identity(value))
            self.graph.outputs[index].name = f"y{index}"
        return ir.Model(self.graph, ir_version=IR_VERSION)

    def draw_feeds(self, batch_size=2):
        return {"x": self.rng.normal(size=(batch_size, *self.shape)).astype("float32")}


def assert_equal_in_float64(baseline, rewritten, feeds, tolerance=1e-12):
    outputs = (reference.run(model, feeds).values() for model in (baseline, rewritten))
    for expected, actual in zip(*outputs, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max())


def optimize_network(net, *outputs, target=X86, tolerance=1e-12):
    """Return (baseline, optimized), after comparing them in float64 and on onnxruntime."""
    baseline, feeds = net.build_model(*outputs), net.draw_feeds()
    model = target.expand_layers(target.optimize(baseline))
    assert_equal_in_float64(baseline, model, feeds, tolerance)
    session = ort.InferenceSession(serialize_model(model), providers=["CPUExecutionProvider"])
    expected_outputs = reference.run(baseline, feeds).values()
    for actual, expected in zip(session.run([], feeds), expected_outputs, strict=True):
        np.testing.assert_allclose(
            actual, expected, 0, max(tolerance, 1e-5) * np.abs(expected).max()
        )
    return baseline, model


def draw_sizes(seed, low=1, high=9):
    return np.random.default_rng(seed).integers(low, high, 2).tolist()


def count_ops(model):
    return Counter(node.op_type for node in model.graph)


def count_dynamic_ops(model):
    """Count the ops that depend on an input, which a runtime cannot fold at load."""
    dependent = find_dependent_values(model.graph, model.graph.inputs)
    return Counter(node.op_type for node in model.graph if node.outputs[0] in dependent)


def count_runtime_ops(model, directory):
    """Count the ops of the graph after onnxruntime has optimized it for this CPU."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    ort.InferenceSession(serialize_model(model), options, providers=["CPUExecutionProvider"])
    return count_ops(ir.load(options.optimized_model_filepath))


def count_conv_macs(model):
    """Return the multiply-adds per sample of the Convs with group 1."""
    convs = [
        n for n in model.graph if n.op_type == "Conv" and n.attributes.get_int("group", 1) == 1
    ]
    return sum(np.prod(n.inputs[1].shape) * np.prod(n.outputs[0].shape[2:]) for n in convs)
