"""Compare with onnxruntime on random attributes and old opsets, which ONNX's node tests omit."""

import os

import numpy as np
import pytest

from cnnx import reference
from cnnx.reference.ops import convolution_kernels
from tests.reference.model_builders import build_single_node_model

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

OLD_OPSETS = [11, 12, 13, 17, 18]


@pytest.fixture(params=range(int(os.environ.get("CNNX_TEST_SEEDS", 40))))
def rng(request):
    return np.random.default_rng(request.param)


def draw_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def draw_integers(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def draw_choice(rng, *options):
    return options[rng.integers(len(options))]


def assert_outputs_match(op_type, inputs, opset, output_count=1, atol=2e-5, **attributes):
    model, feeds = build_single_node_model(op_type, inputs, opset, output_count, **attributes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    expected_outputs = session.run(None, feeds)
    # Ops may receive non-C-contiguous arrays from other ops; the result must not depend on strides.
    strided = {name: np.array(feed, order="F") for name, feed in feeds.items()}
    for dtype, run_feeds in ((None, feeds), (np.float64, strided)):
        results = reference.run(model, run_feeds, dtype).values()
        for actual, expected in zip(results, expected_outputs, strict=True):
            assert actual.shape == expected.shape, attributes
            is_cast = dtype and expected.dtype.kind == "f"
            assert actual.dtype == (dtype if is_cast else expected.dtype)
            np.testing.assert_allclose(actual, expected, 1e-4, atol, err_msg=str(attributes))


def draw_window_attributes(rng, rank):
    kernel = draw_integers(rng, 1, 4, rank)
    window = {"kernel_shape": kernel, "strides": draw_integers(rng, 1, 3, rank)}
    padding = draw_choice(rng, "NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if padding == "NOTSET":
        pads = [int(rng.integers(size)) for size in kernel * 2]
        return window | {"pads": pads, "dilations": draw_integers(rng, 1, 2, rank)}
    # onnxruntime computes negative SAME padding if a stride exceeds the kernel size.
    return window | {
        "auto_pad": padding,
        "strides": list(map(min, kernel, window["strides"], strict=True)),
    }


def draw_channel_counts(rng):
    """Return the group count and the input and output channels per group, often depthwise."""
    return draw_choice(rng, 1, 1, 2, 5), draw_choice(rng, 1, 1, 3), draw_choice(rng, 1, 2, 40)


@pytest.mark.parametrize("block_positions", [3, 512])
def test_conv_matches_onnxruntime(rng, block_positions, monkeypatch):
    monkeypatch.setattr(convolution_kernels, "BLOCK_BYTES", 0)
    monkeypatch.setattr(convolution_kernels, "MIN_BLOCK_POSITIONS", block_positions)
    rank = draw_choice(rng, 1, 2, 2, 3)
    window, (group, in_channels, out_channels) = (
        draw_window_attributes(rng, rank),
        draw_channel_counts(rng),
    )
    x = draw_normal(
        rng, draw_choice(rng, 1, 3), group * in_channels, *draw_integers(rng, 7, 10, rank)
    )
    w = draw_normal(rng, group * out_channels, in_channels, *window["kernel_shape"])
    b = draw_choice(rng, None, draw_normal(rng, len(w)))
    assert_outputs_match("Conv", [x, w, b], draw_choice(rng, 11, 18), group=group, **window)


def test_conv_transpose_matches_onnxruntime(rng):
    rank = draw_choice(rng, 1, 2, 2, 3)
    window, (group, in_channels, out_channels) = (
        draw_window_attributes(rng, rank),
        draw_channel_counts(rng),
    )
    x = draw_normal(
        rng, draw_choice(rng, 1, 2), group * in_channels, *draw_integers(rng, 4, 6, rank)
    )
    w = draw_normal(rng, group * in_channels, out_channels, *window["kernel_shape"])
    if "pads" in window:
        window["output_padding"] = [int(rng.integers(stride)) for stride in window["strides"]]
    elif rng.random() < 0.5:
        sizes = np.multiply(x.shape[2:], window["strides"])
        window["output_shape"] = (sizes - rng.integers(window["strides"])).tolist()
    b = draw_choice(rng, None, draw_normal(rng, group * out_channels))
    assert_outputs_match(
        "ConvTranspose", [x, w, b], draw_choice(rng, 11, 18), group=group, **window
    )


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_pooling_matches_onnxruntime(rng, op_type):
    rank = draw_choice(rng, 1, 2, 3)
    window, output_count = draw_window_attributes(rng, rank), 1
    if "pads" in window:
        window["ceil_mode"] = draw_choice(rng, 0, 1)
    if op_type == "MaxPool":
        window["storage_order"], output_count = draw_choice(rng, 0, 1), draw_choice(rng, 1, 2)
    elif op_type == "LpPool":
        window["p"] = draw_choice(rng, 1, 2, 3)
    elif rng.random() < 0.5:
        window |= {"count_include_pad": 1, "dilations": [1] * rank}
    assert_outputs_match(
        op_type,
        [draw_normal(rng, 2, 3, *draw_integers(rng, 7, 10, rank))],
        22,
        output_count,
        **window,
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_matches_onnxruntime(rng, mode):
    opset = draw_choice(rng, 11, 13, 18, 19)
    x = draw_normal(rng, 2, 3, *draw_integers(rng, 3, 12, 2))
    transforms = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    transforms += {11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}.get(opset, [])
    attributes = {"mode": mode, "coordinate_transformation_mode": draw_choice(rng, *transforms)}
    if mode == "nearest":
        attributes["nearest_mode"] = draw_choice(
            rng, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
        )
    elif opset >= 18:
        attributes["antialias"] = draw_choice(rng, 0, 1)
    if mode == "cubic":
        attributes |= {
            "cubic_coeff_a": draw_choice(rng, -0.5, -0.75),
            "exclude_outside": draw_choice(rng, 0, 1),
        }
    empty = np.zeros(0, np.float32) if opset == 11 else None
    if rng.random() < 0.5:
        inputs = [x, empty, empty, [2, 3, *draw_integers(rng, 1, 20, 2)]]
    else:
        inputs = [x, empty, np.float32([1, 1, *rng.choice([0.5, 0.7, 1.5, 2, 2.3, 3], 2)])]
    assert_outputs_match("Resize", inputs, opset, **attributes)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("size", [1, 19, 39])
def test_nearest_resize_rounds_ties_with_inexact_scale(size, rounding):
    x = np.arange(14, dtype=np.float32)
    assert_outputs_match("Resize", [x, None, None, [size]], 13, nearest_mode=rounding)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_and_resize_matches_onnxruntime(rng, mode):
    roi = np.float32([0, 0, *rng.uniform(-0.2, 0.4, 2), 1, 1, *rng.uniform(0.6, 1.2, 2)])
    inputs = [draw_normal(rng, 1, 2, 7, 9), roi, None, [1, 2, *draw_integers(rng, 1, 6, 2)]]
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    assert_outputs_match("Resize", inputs, 13, mode=mode, **crop)


@pytest.mark.parametrize(("op_type", "gate_count"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_op_matches_onnxruntime(rng, op_type, gate_count):
    direction = draw_choice(rng, "forward", "reverse", "bidirectional")
    direction_count, step_count, batch, features, size = (
        1 + (direction == "bidirectional"),
        5,
        3,
        4,
        6,
    )
    optional = [
        draw_normal(rng, direction_count, 2 * gate_count * size),
        rng.integers(0, step_count + 1, batch, np.int32),
        draw_normal(rng, direction_count, batch, size),
    ]
    attributes = {"direction": direction, "hidden_size": size, "clip": draw_choice(rng, None, 0.8)}
    if op_type == "GRU":
        attributes["linear_before_reset"] = draw_choice(rng, 0, 1)
    if op_type == "LSTM":
        attributes["input_forget"] = draw_choice(rng, 0, 1)
        optional += [
            draw_normal(rng, direction_count, batch, size),
            draw_normal(rng, direction_count, 3 * size),
        ]
    if op_type != "RNN" and rng.random() < 0.5:
        attributes["activations"] = ["HardSigmoid", "Softsign", "Relu"][
            : gate_count - 1
        ] * direction_count
        attributes |= {
            "activation_alpha": [0.3] * direction_count,
            "activation_beta": [0.4] * direction_count,
        }
    inputs = [
        draw_normal(rng, step_count, batch, features),
        draw_normal(rng, direction_count, gate_count * size, features),
    ]
    inputs += [draw_normal(rng, direction_count, gate_count * size, size) / 3]
    inputs += [draw_choice(rng, None, value) for value in optional]
    assert_outputs_match(
        op_type, inputs, draw_choice(rng, 11, 14), 2 + (op_type == "LSTM"), **attributes
    )


def test_grid_sample_matches_onnxruntime(rng):
    rank, mode = draw_choice(rng, (2, "linear"), (2, "nearest"), (2, "cubic"), (3, "linear"))
    inputs = [
        draw_normal(rng, 2, 3, *draw_integers(rng, 2, 6, rank)),
        draw_normal(rng, 2, *[4] * rank, rank),
    ]
    padding = draw_choice(rng, "zeros", "border", "reflection")
    corners = draw_choice(rng, 0, 1)
    assert_outputs_match(
        "GridSample", inputs, 20, mode=mode, padding_mode=padding, align_corners=corners
    )


def test_roi_align_matches_onnxruntime(rng):
    corners = np.sort(rng.uniform(-3, 22, (4, 2, 2)), axis=1).reshape(4, 4).astype(np.float32)
    inputs = [draw_normal(rng, 2, 3, 8, 9), corners, [0, 1, 1, 0]]
    attributes = {"output_height": 2, "output_width": 3, "sampling_ratio": draw_choice(rng, 0, 2)}
    attributes |= {"spatial_scale": 0.5, "mode": draw_choice(rng, "avg", "max")}
    assert_outputs_match("RoiAlign", inputs, draw_choice(rng, 11, 16), **attributes)


def test_non_max_suppression_matches_onnxruntime(rng):
    inputs = [
        np.abs(draw_normal(rng, 2, 30, 4)),
        draw_normal(rng, 2, 3, 30),
        [draw_choice(rng, 3, 100)],
    ]
    thresholds = [np.float32([0.3]), draw_choice(rng, None, np.float32([0.1]))]
    assert_outputs_match(
        "NonMaxSuppression", inputs + thresholds, 11, center_point_box=draw_choice(rng, 0, 1)
    )


def test_quantized_conv_matches_onnxruntime(rng):
    window, (group, in_channels, out_channels) = (
        draw_window_attributes(rng, 2),
        draw_channel_counts(rng),
    )
    x = rng.integers(0, 256, (2, group * in_channels, 8, 9), np.uint8)
    # 7-bit weights cannot saturate the accumulators of onnxruntime's kernels on any processor.
    w = rng.integers(-63, 64, (group * out_channels, in_channels, *window["kernel_shape"]), np.int8)
    w_scale = rng.uniform(0.01, 0.02, len(w)).astype(np.float32)
    operands = [x, np.float32(0.1), np.uint8(120), w, w_scale, np.zeros(len(w), np.int8)]
    operands += [np.float32(0.3), np.uint8(99), rng.integers(-999, 999, len(w), np.int32)]
    assert_outputs_match("QLinearConv", operands, 13, atol=1, group=group, **window)


def test_slice_and_pad_match_onnxruntime(rng):
    x = draw_normal(rng, 4, 5, 6)
    starts, ends = draw_integers(rng, -8, 8, 2), draw_integers(rng, -8, 8, 2)
    assert_outputs_match("Slice", [x, starts, ends, [-1, 0], rng.choice([-2, -1, 1, 3], 2)], 11)
    mode = draw_choice(rng, "constant", "edge", "reflect")
    assert_outputs_match("Pad", [x, draw_integers(rng, -1, 2, 6), np.float32(7)], 11, mode=mode)


@pytest.mark.parametrize("opset", OLD_OPSETS)
@pytest.mark.parametrize(
    "name", ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"]
)
def test_reduce_accepts_axes_as_attribute_or_input(name, opset):
    x = np.abs(draw_normal(np.random.default_rng(opset), 2, 3, 4))
    for axes, keepdims in ((None, 0), ([-1, 0], 1), ([1], 0)):
        if opset >= (13 if name == "Sum" else 18):
            assert_outputs_match(f"Reduce{name}", [x, axes], opset, keepdims=keepdims)
        else:
            assert_outputs_match(f"Reduce{name}", [x], opset, keepdims=keepdims, axes=axes)


@pytest.mark.parametrize("opset", OLD_OPSETS)
def test_shape_ops_accept_arguments_as_attribute_or_input(opset):
    x = draw_normal(np.random.default_rng(opset), 1, 6, 1)
    assert_outputs_match("Squeeze", [x], opset)
    assert_outputs_match("Split", [x], opset, 3, axis=1, num_outputs=3 if opset >= 18 else None)
    if opset < 13:
        assert_outputs_match("Squeeze", [x], opset, axes=[-1])
        assert_outputs_match("Unsqueeze", [x], opset, axes=[-1, 1])
        assert_outputs_match("Split", [x], opset, 2, axis=-2, split=[1, 5])
    else:
        assert_outputs_match("Squeeze", [x, [-1]], opset)
        assert_outputs_match("Unsqueeze", [x, [-1, 1]], opset)
        assert_outputs_match("Split", [x, [1, 5]], opset, 2, axis=-2)


@pytest.mark.parametrize("opset", OLD_OPSETS)
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_flattens_before_opset_13(op_type, opset):
    for axis in (None, 0, 1, -1):
        assert_outputs_match(
            op_type, [draw_normal(np.random.default_rng(opset), 2, 3, 4)], opset, axis=axis
        )


def test_legacy_op_signatures_match_onnxruntime():
    rng = np.random.default_rng(0)
    x, channels = draw_normal(rng, 2, 4, 5, 6), [np.abs(draw_normal(rng, 4)) for _ in range(4)]
    assert_outputs_match("BatchNormalization", [x, *channels], 11, epsilon=0.1)
    assert_outputs_match("Dropout", [x], 11, ratio=0.3)
    assert_outputs_match("Clip", [x], 9, min=-0.5)
    assert_outputs_match("Pad", [x], 9, pads=[0, 0, 1, 2, 0, 0, 2, 1], value=3.0)
    assert_outputs_match("Slice", [x], 9, starts=[1], ends=[-1], axes=[2])
    assert_outputs_match("TopK", [x], 9, 2, k=2)
    assert_outputs_match("Upsample", [x, np.float32([1, 1, 2, 3])], 9, mode="linear")
    assert_outputs_match("Resize", [x, np.float32([1, 1, 2, 1.5])], 10)
    assert_outputs_match("GridSample", [x, draw_normal(rng, 2, 3, 3, 2)], 16, mode="bicubic")
    assert_outputs_match("DFT", [x[..., :2]], 17)
    assert_outputs_match("GlobalLpPool", [x], 11, p=3)
    assert_outputs_match("LRN", [x], 11, size=3, alpha=0.1)
