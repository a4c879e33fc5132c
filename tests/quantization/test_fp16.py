"""Float16 conversion halves the size, keeps float32 inputs and outputs, and avoids overflow."""

import numpy as np
import onnx
import pytest

import cnnx
from cnnx.onnx_io.serialization import serialize_model
from cnnx.quantization.calibration import Interval
from cnnx.quantization.fp16 import Fp16Scheme
from tests.helpers import run_onnxruntime
from tests.passes.networks import NetworkBuilder
from tests.quantization.model_builders import (
    add_dense,
    draw_samples,
    quantize_and_measure_error,
    save_classifier,
    save_float_model,
    set_layer_name,
)


def get_fp16_layers(path):
    graph = onnx.load(path).graph
    fp16_weights = {w.name for w in graph.initializer if w.data_type == onnx.TensorProto.FLOAT16}
    return {node.name.split("/")[0] for node in graph.node if fp16_weights.intersection(node.input)}


def test_converts_entire_network_between_two_casts(tmp_path):
    net = NetworkBuilder(0, 16, 6, 6)
    x = net.op.MaxPool(net.op.Relu(net.add_conv(net.x, 32, 3)), kernel_shape=[2, 2])
    model = net.build_model(net.op.Softmax(add_dense(net, net.op.Flatten(net.op.Add(x, x)), 10)))
    path, error = quantize_and_measure_error(model, draw_samples(net, 8), tmp_path, to="fp16")
    graph = onnx.load(path).graph
    assert 0 < error < 0.3
    assert [node.op_type for node in graph.node].count("Cast") == 2
    assert {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)} == {1}
    assert path.stat().st_size < 0.55 * (tmp_path / "float.onnx").stat().st_size
    assert cnnx.verify(path).passed


def test_excludes_layers_that_overflow_float16(tmp_path):
    source, data, labels = save_classifier(tmp_path, sample_count=60, outlier_scale=1e5)
    output = tmp_path / "out.onnx"
    report = cnnx.quantize(source, output, data, labels, to="fp16")
    assert report.kept == {"second": "range", "third": "range"}
    assert get_fp16_layers(output) == {"first", "fourth", "head"}
    fp16_scores = cnnx.reference.run(output, {"x": data}, dtype=None)["scores"]
    np.testing.assert_allclose(fp16_scores, run_onnxruntime(source, data)[0], atol=0.02)


def test_budget_detects_rounding_that_cpu_provider_skips(tmp_path):
    net = NetworkBuilder(0, 8)
    x = set_layer_name(net, "shift").op.Gemm(net.x, np.eye(8), np.full(8, 2000))
    x = set_layer_name(net, "undo").op.Sub(net.op.Relu(x), 2000)
    source = save_float_model(
        net.build_model(add_dense(set_layer_name(net, "last"), x, 1)), tmp_path / "float.onnx"
    )
    output, data = tmp_path / "out.onnx", draw_samples(net, 100)
    assert cnnx.quantize(source, output, data, max_drop=100, to="fp16").drop.points > 10
    assert cnnx.quantize(source, output, data, to="fp16").kept == {"shift": "accuracy"}
    assert get_fp16_layers(output) == {"last"}


def test_rejects_full_range_for_fp16(tmp_path):
    with pytest.raises(cnnx.CnnxError, match="full_range=True"):
        cnnx.quantize("a.onnx", tmp_path / "b.onnx", [[0.0]], to="fp16", full_range=True)


def test_simulation_rounds_float32_layers_to_tf32():
    net = NetworkBuilder(0, 1, 1, 1)
    first = net.op.Conv(net.x, np.ones((1, 1, 1, 1)))
    second = net.op.Conv(net.x, np.full((1, 1, 1, 1), 1 + 2**-12))  # TF32 rounds this weight to 1.
    model = net.build_model(first, second)
    ranges = {value.name: Interval(0, 1) for value in (net.x, first, second)}
    simulation = Fp16Scheme(model, ranges).build_cpu_model({second.producer().name})
    outputs = cnnx.Session(serialize_model(simulation)).run({"x": np.ones((1, 1, 1, 1))})
    assert outputs["y1"].item() == 1
