import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import cnnx
from cnnx.data import PixelScale
from cnnx.data.images import ImageArray
from cnnx.data.pixel_scale import ImageLayout
from tests.model_builders import run_cli, save_identity_model

SIZE = (12, 16)


def _resize_with_tensorflow(pixels, resize, interpolation):
    is_antialiased = interpolation == "antialiased"
    method = "bilinear" if is_antialiased else interpolation
    if resize == "letterbox":
        return tf.image.resize_with_pad(pixels, *SIZE, method, is_antialiased)
    crop = resize == "center-crop"
    return keras.ops.image.resize(pixels, SIZE, method, is_antialiased, crop_to_aspect_ratio=crop)


@pytest.mark.parametrize("interpolation", ["antialiased", "bilinear", "nearest"])
@pytest.mark.parametrize("resize", ["stretch", "center-crop", "letterbox"])
def test_matches_tensorflow(tmp_path, resize, interpolation):
    model = save_identity_model(tmp_path, "N, 12, 16, 3")
    for shape in [(37, 23), (24, 64), (5, 9), SIZE]:
        pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        Image.fromarray(pixels).save(path := tmp_path / "a.png")
        options = {"resize": resize, "interpolation": interpolation}
        actual = cnnx.run(model, path, pixel_scale="0..255", **options)["y"][0]
        expected = _resize_with_tensorflow(pixels.astype(np.float32), **options)
        # Pillow rounds to uint8 after each of its two passes.
        tolerance = 1.001 if interpolation == "antialiased" else 1e-3
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_letterbox_uses_aspect_ratio_after_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (801, 401), 255).save(path := tmp_path / "a.jpg", exif=exif)
    model = save_identity_model(tmp_path, "N, 16, 16, 1")
    actual = cnnx.run(model, path, pixel_scale="0..1", resize="letterbox")["y"][0, ..., 0]
    np.testing.assert_array_equal(actual, np.pad(np.ones((16, 8)), [(0, 0), (3, 5)]))


def test_rejects_unknown_resize_mode(tmp_path):
    Image.new("L", (8, 8)).save(path := tmp_path / "a.png")
    result = run_cli("run", save_identity_model(tmp_path, "N, 8, 8, 1"), path, "--resize", "fill")
    assert result.exit_code == 2
    assert "letterbox" in result.stderr


def test_reads_8_bit_images_as_uint8(tmp_path):
    Image.new("RGB", (9, 9)).save(path := tmp_path / "a.png")
    assert ImageArray([str(path)], ImageLayout(4, 4, 3, -1))[:].dtype == np.uint8


@pytest.mark.parametrize("text", ["0..255", "-1..1", "torch", "caffe"])
def test_scaling_uint8_pixels_equals_rounded_float64_result(text):
    pixels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1).repeat(3, -1)
    pixels[..., 1:] += np.uint8([7, 99])
    scale = PixelScale.parse(text)
    expected = scale.apply(pixels, -1).astype(np.float32)
    np.testing.assert_array_equal(scale.apply(pixels, -1, expected.dtype), expected, strict=True)
