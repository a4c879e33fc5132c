import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from PIL import Image

import cnnx
from cnnx.data import PixelScale
from tests.helpers import count_file_ops, run_onnxruntime
from tests.model_builders import save_text_model
from tests.processing.networks import draw_images, save_classifier, save_identity_network

SIZES = [(14, 20), (40, 40), (60, 23), (9, 50), (5, 7), (14, 37)]


@pytest.fixture
def optimize(tmp_path, out):
    def optimize_identity(shape, dtype="float", **options):
        source = save_identity_network(tmp_path / "in.onnx", shape, dtype)
        return cnnx.optimize(
            source, out, **{"image_input": True, "pixel_scale": "0..255"} | options
        )

    return optimize_identity


@pytest.mark.parametrize("resize", ["stretch", "center-crop", "letterbox"])
@pytest.mark.parametrize("interpolation", ["antialiased", "bilinear", "nearest"])
def test_resize_matches_tensorflow(optimize, out, resize, interpolation):
    optimize("N, 14, 20, 3", resize=resize, interpolation=interpolation)
    options = {"antialias": True} if interpolation == "antialiased" else {"method": interpolation}
    # `resize_with_pad` fits 1x1 to 13x13, because 1 / (1 / 14) is below 14 in float32.
    for size in SIZES + [(1, 1)] * (resize != "letterbox"):
        expected = images = draw_images(*size)
        if resize == "center-crop":
            height = max(1, min(size[0], size[1] * 14 // 20))
            width = max(1, min(size[1], size[0] * 20 // 14))
            corner = (size[0] - height) // 2, (size[1] - width) // 2
            expected = tf.image.crop_to_bounding_box(images, *corner, height, width)
        if resize == "letterbox":
            expected = tf.image.resize_with_pad(expected, 14, 20, **options)
        else:
            expected = tf.image.resize(expected, (14, 20), **options)
        np.testing.assert_allclose(run_onnxruntime(out, images)[0], expected, atol=0.01)


def test_center_crop_matches_keras(optimize, out):
    optimize("N, 14, 20, 3", resize="center-crop", interpolation="bilinear")
    for images in (draw_images(61, 23), draw_images(23, 61)):
        expected = keras.ops.image.resize(images / 1.0, (14, 20), crop_to_aspect_ratio=True)
        np.testing.assert_allclose(run_onnxruntime(out, images)[0], expected, atol=0.01)


@pytest.mark.parametrize(
    ("shape", "dtype", "scale", "file_shape"),
    [
        ("N, 3, 14, 20", "float", "caffe", ("N", "height", "width", 3)),
        ("N, 14, 20", "float", "0..1", ("N", "height", "width", 1)),
        ("14, 20, 3", "float", "torch", (1, "height", "width", 3)),
        ("2, 14, 20, 4", "float16", "-1..1", (2, "height", "width", 4)),
        ("N, rows, columns, 3", "float", "torch", ("N", "rows", "columns", 3)),
        ("N, 14, width, 1", "double", "1/255", ("N", "height", "image_width", 1)),
        ("N, 14, 20, 3", "uint8", None, ("N", "height", "width", 3)),
        ("N, 14, 20, 3", "int8", "-128..127", ("N", "height", "width", 3)),
    ],
)
def test_file_computes_what_run_computes(optimize, out, tmp_path, shape, dtype, scale, file_shape):
    (spec,) = optimize(shape, dtype, pixel_scale=scale).inputs
    assert (spec.dtype, spec.shape) == (np.uint8, file_shape)
    images = draw_images(31, 45, file_shape[3], count=2 if file_shape[0] == 2 else 1)
    images[..., 3:] = 255  # Pillow weights colors by their opacity.
    Image.fromarray(images[0].squeeze()).save(path := tmp_path / "image.png")
    expected = cnnx.run(tmp_path / "in.onnx", path, pixel_scale=scale)["y"][0].astype(float)
    actual = run_onnxruntime(out, images)[0].reshape(-1, *expected.shape)[0]
    level = max(PixelScale.parse(scale or "0..255").factor)
    np.testing.assert_allclose(actual, expected, atol=1.1 * level)


@pytest.mark.parametrize("scale", ["0..1", "-1..1", "torch", "caffe"])
@pytest.mark.parametrize("first_op", ["Identity", "Softsign"])
def test_scale_is_folded_only_into_a_convolution(tmp_path, out, scale, first_op):
    source = save_classifier(tmp_path / "in.onnx", first_op=first_op)
    cnnx.optimize(source, out, image_input=True, pixel_scale=scale)
    images = draw_images(12, 16)
    (expected,) = run_onnxruntime(source, PixelScale.parse(scale).apply(images, -1).astype("f"))
    np.testing.assert_allclose(run_onnxruntime(out, images)[0], expected, rtol=1e-4, atol=1e-4)
    counts = count_file_ops(out)
    assert counts["Mul"] + counts["Gather"] == (first_op != "Identity")
    assert counts["Add"] == (scale != "0..1")


def test_added_nodes_pass_over_the_image_at_most_three_times(tmp_path, out):
    cnnx.optimize(save_classifier(tmp_path / "in.onnx"), out, image_input=True, pixel_scale="caffe")
    nodes = [n.op_type for n in onnx.load(out).graph.node if n.name.startswith("cnnx.")]
    assert nodes == ["Shape", "Concat", "Cast", "Resize", "Add"]


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        ("N, 14, 20, 3", "float", {"pixel_scale": None}, "requires the range of input x"),
        ("N, 14, 20, 1", "float", {"pixel_scale": "torch"}, "need 3 channels"),
        ("N, 14, 20, 3", "int8", {}, "cannot hold pixels scaled as 0..255. Try -128..127"),
        ("N, 100", "float", {}, "exactly one input that is shaped like an image"),
        ("N, H, W, 3", "float", {"resize": "letterbox"}, "requires a static height and width"),
        ("N, 14, 20, 3", "float", {"resize": "crop"}, "must be stretch or center-crop"),
        ("N, 14, 20, 3", "float", {"image_input": False, "resize": "stretch"}, "image_input=True"),
    ],
)
def test_invalid_options_write_nothing(optimize, out, shape, dtype, options, message):
    with pytest.raises(cnnx.CnnxError, match=message):
        optimize(shape, dtype, **options)
    assert not out.exists()


def test_other_inputs_are_unchanged(tmp_path, out):
    signature = "(float[N, 1, 1, 3] gain, float[N, 8, 8, 3] x) => (float[N, 8, 8, 3] y)"
    two_images = save_text_model(tmp_path / "two.onnx", signature, "y = Mul(x, gain)")
    with pytest.raises(cnnx.CnnxError, match="but the model has 2"):
        cnnx.optimize(two_images, out, image_input=True, pixel_scale="0..1")
    signature = signature.replace("N, 1, 1, 3", "3")
    source = save_text_model(tmp_path / "in.onnx", signature, "y = Mul(x, gain)")
    cnnx.optimize(source, out, image_input=True, pixel_scale="0..1")
    gain, images = np.float32([1, 2, 3]), draw_images(8, 8)
    np.testing.assert_allclose(run_onnxruntime(out, gain, images)[0], images / 255 * gain, 1e-6)
