"""Int8 graphs match their float source, run in integer kernels, and are portable across CPUs."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from cnnx import Session, VerificationError, reference
from cnnx.graphs.op_helpers import build_nearest_resize
from cnnx.targets import X86
from cnnx.verification.quantized import verifier
from tests.helpers import run_onnxruntime
from tests.passes.networks import NetworkBuilder, count_ops
from tests.passes.test_winograd import add_random_conv
from tests.quantization.model_builders import (
    add_dense,
    count_runtime_kernels,
    draw_samples,
    quantize_and_measure_error,
)

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "Add", "Mul", "Relu"}


def add_squeeze_excitation(net, x):
    squeezed = net.op.Relu(net.add_conv(net.op.GlobalAveragePool(x), 8, 1))
    return net.op.Mul(x, net.op.HardSigmoid(net.add_conv(squeezed, x.shape[1], 1), alpha=1 / 6))


def add_batch_norm(net, x):
    gamma, beta, mean, variance = net.rng.uniform(0.5, 1.5, (4, x.shape[1])).astype("float32")
    return net.op.Relu(net.op.BatchNormalization(net.op.Relu(x), gamma, beta, mean, variance))


BLOCKS = {
    "residual": lambda net, x: net.op.Relu(net.op.Add(x, net.add_conv(net.op.Relu(x), 16, 3))),
    "relu6": lambda net, x: net.op.Clip(x, 0, 6),
    "max pool": lambda net, x: net.op.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "average pool": lambda net, x: net.op.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]),
    "padded pool": lambda net, x: net.op.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "concat": lambda net, x: net.op.Concat(x, net.op.Relu(net.add_conv(x, 8, 3)), axis=1),
    "hard-swish": lambda net, x: net.op.HardSwish(x),
    "leaky": lambda net, x: net.op.LeakyRelu(x, alpha=0.1),
    "squeeze-excitation": add_squeeze_excitation,
    "batch norm": add_batch_norm,
    "depthwise": lambda net, x: net.add_conv(net.op.Relu(net.add_conv(x, 24, 1)), 24, 3, group=24),
    "upsampling": lambda net, x: build_nearest_resize(net.op, net.op.Relu(x), [1, 1, 2, 3]),
    "reflect": lambda net, x: net.op.Pad(x, [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
}


def build_network(block, *sizes):
    net = NetworkBuilder(0, 4, *sizes)
    x = net.op.Relu(net.add_conv(block(net, net.add_conv(net.x, 16, 3)), 8, 3))
    x = net.op.Relu(add_dense(net, net.op.Flatten(net.op.GlobalAveragePool(x)), 16))
    return net, net.build_model(add_dense(net, x, 4))


@pytest.mark.parametrize("block", BLOCKS)
def test_block_runs_in_integer_kernels(block, tmp_path):
    net, model = build_network(BLOCKS[block], 14, 14)
    path, error = quantize_and_measure_error(model, draw_samples(net, 8), tmp_path)
    kernels = count_runtime_kernels(path)
    assert error < 4
    assert not FLOAT_KERNELS & kernels.keys(), kernels
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"], kernels["QGemm"]) == (
        1,
        0,
        2,
    ), kernels


def test_1d_layers_run_in_integer_kernels(tmp_path):
    net, model = build_network(
        lambda net, x: net.op.MaxPool(BLOCKS["residual"](net, x), kernel_shape=[2]), 40
    )
    path, error = quantize_and_measure_error(model, draw_samples(net, 8), tmp_path)
    assert error < 4
    assert not FLOAT_KERNELS & count_runtime_kernels(path).keys()


@pytest.mark.parametrize("sizes", [(6, 6), ("height", "width")])
def test_swish_runs_as_one_fused_kernel(sizes, tmp_path):
    net, model = build_network(lambda net, x: net.op.Mul(x, net.op.Sigmoid(x)), *sizes)
    path, error = quantize_and_measure_error(
        model, net.rng.normal(size=(8, 4, 6, 6)).astype("float32"), tmp_path
    )
    kernels = count_runtime_kernels(path)
    assert error < 4
    assert (kernels["QuickGelu"], kernels["QLinearConv"]) == (1, 2)


@pytest.mark.parametrize("seed", range(24))
def test_packed_stem_matches_float_conv_at_borders(seed, tmp_path):
    net = NetworkBuilder(seed, seed % 3 + 1, *[7, 24][seed % 4 == 0 :])
    model, data = net.build_model(add_random_conv(net, net.x)), draw_samples(net, 4)
    path, _ = quantize_and_measure_error(model, data, tmp_path)
    (expected,), (actual,) = (
        run_onnxruntime(tmp_path / "float.onnx", data),
        run_onnxruntime(path, data),
    )
    np.testing.assert_allclose(actual, expected, atol=0.03 * abs(expected).max())


def test_quantizes_x86_optimized_graph_completely(tmp_path):
    net = NetworkBuilder(0, 64, 64, 3)
    x = net.add_conv(net.op.Transpose(net.x, perm=[0, 3, 1, 2]), 30, 3, strides=[4, 4])
    x = net.op.Relu(
        net.add_conv(add_squeeze_excitation(net, net.op.MaxPool(x, kernel_shape=[1, 2])), 32, 1)
    )
    x = net.op.Relu(net.add_conv(build_nearest_resize(net.op, x, [1, 1, 2, 2]), 16, 3))
    exported = X86.optimize(net.build_model(net.add_conv(x, 4, 1)))
    assert count_ops(exported)["Resize"] > 2
    path, error = quantize_and_measure_error(exported, draw_samples(net, 4), tmp_path)
    kernels = count_runtime_kernels(path)
    assert error < 5
    assert not (FLOAT_KERNELS | {"Resize"}) & kernels.keys(), kernels
    assert kernels["QuantizeLinear"] == kernels["DequantizeLinear"] == 1


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-2, 2), (-3, 3), (-9, 12), (-9, 200)])
def test_hard_swish_error_is_bounded_for_any_range(low, high, tmp_path):
    net = NetworkBuilder(0, 1, 511)
    negation = -np.ones((1, 1, 1))
    model = net.build_model(net.op.Conv(net.op.HardSwish(net.op.Conv(net.x, negation)), negation))
    x = np.linspace(low, high, 511, dtype="float32")[None, None]
    (actual,) = run_onnxruntime(quantize_and_measure_error(model, -x, tmp_path)[0], -x)
    np.testing.assert_allclose(-actual, x * np.clip(x / 6 + 0.5, 0, 1), atol=(high - low) / 100)


def compute_pair_sums(path):
    """Return each weight tensor's minimum and maximum sum of two products with activation 255.

    Each kernel packs weights in its own order, so any two weights of a tensor may be paired.
    """
    tensors = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    ordered = [np.sort(w.astype(int), axis=None) for w in tensors if w.dtype == "i1" and w.ndim > 1]
    return [255 * pair.sum() for w in ordered for pair in (w[:2], w[-2:])]


@pytest.fixture
def disabled_runtime_check(monkeypatch):
    """Disable the runtime check, which rejects a full-range model on a CPU without VNNI."""
    monkeypatch.setattr(verifier, "MAX_LSB_ERROR", np.inf)


def patch_session_outputs(monkeypatch, transform):
    run = Session.run

    def run_transformed(session, feeds):
        return {name: transform(name, y) for name, y in run(session, feeds).items()}

    monkeypatch.setattr(Session, "run", run_transformed)


@pytest.mark.parametrize(("full_range", "max_weight"), [(False, 64), (True, 127)])
def test_saturation_fails_only_full_range(full_range, max_weight, tmp_path, monkeypatch):
    net, data = NetworkBuilder(0, 2), np.ones((4, 2), "float32")
    hidden = net.op.Relu(net.op.MatMul(net.x, np.ones((2, 3))))
    model = net.build_model(net.op.MatMul(hidden, np.ones((3, 1))))
    # Each hidden unit is one pair sum, 2 * 255 * max_weight, which is quantized to 255.
    int16_limit = min(round(255 * 32767 / (2 * 255 * max_weight)), 255)

    def saturate_hidden_layer(_, y):
        return np.minimum(y, int16_limit) if y.dtype == np.uint8 and y.shape[1] == 3 else y

    patch_session_outputs(monkeypatch, saturate_hidden_layer)
    if full_range:
        with pytest.raises(VerificationError, match="without VNNI"):
            quantize_and_measure_error(model, data, tmp_path, full_range=True)
    else:
        quantize_and_measure_error(model, data, tmp_path)
    assert (tmp_path / "quantized.onnx").exists() != full_range


def test_float_output_mismatch_omits_vnni_advice(tmp_path, monkeypatch):
    net = NetworkBuilder(0, 1)  # With one input feature, there is no pair sum to saturate.
    model = net.build_model(add_dense(net, net.x, 4))
    patch_session_outputs(monkeypatch, lambda name, y: y + 1 if name == "y0" else y)
    with pytest.raises(VerificationError) as raised:
        quantize_and_measure_error(model, draw_samples(net, 4), tmp_path, full_range=True)
    assert raised.value.report.first_mismatch.output == "y0"
    assert "VNNI" not in str(raised.value)


@pytest.mark.parametrize("block", ["residual", "average pool", "batch norm", "depthwise"])
def test_int16_pair_sums_saturate_only_with_full_range(block, tmp_path, disabled_runtime_check):
    net, model = build_network(BLOCKS[block], 6, 6)
    data, limits = draw_samples(net, 4), np.iinfo(np.int16)
    sums = compute_pair_sums(quantize_and_measure_error(model, data, tmp_path)[0])
    assert len(sums) >= 8
    assert limits.min <= min(sums) <= max(sums) <= limits.max
    full_range_path, _ = quantize_and_measure_error(model, data, tmp_path, full_range=True)
    assert max(compute_pair_sums(full_range_path)) > limits.max


INFERENCE_SCRIPT = """
import sys, numpy, onnxruntime
for path in sys.argv[1:]:
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": numpy.load(path + ".x.npy")})
    numpy.save(path + ".y.npy", y)
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_outputs_match_on_emulated_cpu_without_vnni(tmp_path, disabled_runtime_check):
    net, model = build_network(
        lambda net, x: add_squeeze_excitation(net, net.op.HardSwish(x)), 6, 6
    )
    data, paths = draw_samples(net, 4), [tmp_path / "portable.onnx", tmp_path / "full.onnx"]
    for path, full_range in zip(paths, (False, True), strict=True):
        quantize_and_measure_error(model, data, tmp_path, full_range=full_range)[0].rename(path)
        np.save(f"{path}.x.npy", data)
    haswell = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", INFERENCE_SCRIPT, *paths]
    subprocess.run(haswell, check=True, capture_output=True)
    portable_output, full_range_output = (np.load(f"{path}.y.npy") for path in paths)
    np.testing.assert_array_equal(portable_output, run_onnxruntime(paths[0], data)[0])
    expected = reference.run(paths[1], {"x": data})["y0"]
    assert abs(full_range_output - expected).max() > 0.03 * abs(expected).max()


def test_quantizes_degenerate_channels_and_intermediate_outputs(tmp_path):
    net = NetworkBuilder(0, 4, 5, 5)
    weights = net.rng.normal(size=(4, 4, 3, 3)) * np.array([1, 0, 1e-20, 1])[:, None, None, None]
    hidden = net.op.Relu(net.op.Conv(net.x, weights, [0, 3, -2, 1]))
    path, error = quantize_and_measure_error(
        net.build_model(hidden, net.add_conv(hidden, 4, 1)), draw_samples(net, 8), tmp_path
    )
    graph = onnx.load(path).graph
    assert error < 3
    signature = [(x.name, x.type.tensor_type.elem_type) for x in (*graph.input, *graph.output)]
    assert signature == [(name, onnx.TensorProto.FLOAT) for name in ("x", "y0", "y1")]
