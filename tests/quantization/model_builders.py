"""Build small float models, quantize them, and inspect the kernels that onnxruntime selects."""

import numpy as np
import onnxruntime as ort

import cnnx
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.finalize_names import finalize_model
from tests.helpers import count_file_ops, run_onnxruntime
from tests.passes.networks import NetworkBuilder


def save_float_model(model, path):
    finalize_model(model, [value.name for value in model.graph.outputs], {})
    path.write_bytes(serialize_model(model))
    return path


def draw_samples(net, count):
    return net.draw_feeds(count)["x"]


def set_layer_name(net, name):
    net.op.layers = [name]
    return net


def add_dense(net, x, units):
    weights = net.rng.normal(size=(x.shape[1], units)) / np.sqrt(x.shape[1])
    return net.op.Gemm(x, weights, np.zeros(units))


def save_classifier(directory, sample_count=600, outlier_scale=1.0):
    """Save a five-class classifier, and return its path, noisy samples and their labels.

    `outlier_scale` multiplies one channel of layer "second" and divides its weights in "third".
    """
    net = NetworkBuilder(0, 4, 6, 6)
    patterns, labels = draw_samples(net, 5), np.arange(sample_count) % 5
    data = patterns[labels] + 0.3 * draw_samples(net, sample_count)
    x, scales = net.x, np.array([outlier_scale] + [1] * 7)[:, None, None]
    for name in ("first", "second", "third", "fourth"):
        weights = net.rng.normal(size=(8, x.shape[1], 3, 3)) / np.sqrt(4.5 * x.shape[1])
        weights *= {"second": scales[:, None], "third": 1 / scales}.get(name, 1)
        x = set_layer_name(net, name).op.Relu(net.op.Conv(x, weights, pads=[1] * 4))
    model = net.build_model(net.op.Flatten(x))
    features = cnnx.reference.run(model, {"x": patterns})["y0"]
    logits = set_layer_name(net, "head").op.Gemm(
        model.graph.outputs.pop(), 10 * np.linalg.pinv(features), np.zeros(5)
    )
    model.graph.outputs.append(net.op.Softmax(logits))
    model.graph.outputs[0].name = "scores"
    return save_float_model(model, directory / "float.onnx"), data, labels


def quantize_and_measure_error(model, data, directory, **options):
    """Quantize without a budget, and return the output path and the relative error in percent."""
    source, path = save_float_model(model, directory / "float.onnx"), directory / "quantized.onnx"
    cnnx.quantize(source, path, data, max_drop=100, allow_slower=True, threads=1, **options)
    pairs = zip(run_onnxruntime(source, data), run_onnxruntime(path, data), strict=True)
    return path, max(100 * np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in pairs)


def count_runtime_kernels(path):
    """Count the ops that onnxruntime runs after its own fusions."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(fused := path.with_suffix(".fused.onnx"))
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return count_file_ops(fused)
