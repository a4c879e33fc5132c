import numpy as np
import pytest
from PIL import Image

import cnnx
from cnnx.metadata_keys import PIXEL_SCALE_KEY
from tests.model_builders import run_cli, save_identity_model, save_text_model

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
UNSCALED = {PIXEL_SCALE_KEY: "0..255"}


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def _run_identity(directory, shape, data, **options):
    return cnnx.run(save_identity_model(directory, shape, metadata=UNSCALED), data, **options)["y"]


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "TIFF", "PPM", "WEBP"])
def test_detects_image_format_by_content(tmp_path, image_format):
    Image.fromarray(PIXELS).save(tmp_path / "scan", image_format, lossless=True)
    np.testing.assert_array_equal(
        _run_identity(tmp_path, "N, 8, 12, 3", tmp_path / "scan"), [PIXELS]
    )


def test_converts_image_to_input_layout_channels_and_size(tmp_path, image_path):
    np.testing.assert_array_equal(
        _run_identity(tmp_path, "N, 3, 8, 12", image_path)[0], PIXELS.transpose(2, 0, 1)
    )
    gray = PIXELS @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(
        _run_identity(tmp_path, "N, 8, 12, 1", image_path)[0, ..., 0], gray, atol=0.51
    )
    np.testing.assert_allclose(_run_identity(tmp_path, "N, 8, 12", image_path)[0], gray, atol=0.51)
    assert _run_identity(tmp_path, "N, 16, 10, 3", image_path).shape == (1, 16, 10, 3)
    assert _run_identity(tmp_path, "N, 16, W, 3", image_path).shape == (1, 16, 24, 3)
    assert _run_identity(tmp_path, "N, H, W, 3", image_path, image_size=(5, 6)).shape == (
        1,
        5,
        6,
        3,
    )
    with pytest.raises(cnnx.CnnxError, match="not shaped like an image"):
        _run_identity(tmp_path, "N, 288", image_path)


def test_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation 6 rotates the image 90 degrees clockwise for display.
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "side.png", exif=exif)
    np.testing.assert_array_equal(
        _run_identity(tmp_path, "N, 8, 12, 3", tmp_path / "side.png"), [PIXELS]
    )


def test_scales_16_bit_grayscale_without_clipping(tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    actual = _run_identity(tmp_path, "N, 8, 12, 1", tmp_path / "deep.png")
    np.testing.assert_array_equal(actual, [PIXELS[..., :1]])


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ("0..1", PIXELS / 255),
        ("1/255", PIXELS / 255),
        ("-1..1", PIXELS / 127.5 - 1),
        ("torch", (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("Caffe", PIXELS[..., ::-1] - [103.939, 116.779, 123.68]),
    ],
)
def test_uses_pixel_scale_from_metadata_or_argument(tmp_path, image_path, scale, expected):
    recorded = save_identity_model(tmp_path, "N, 8, 12, 3", metadata={PIXEL_SCALE_KEY: scale})
    for data in (image_path, PIXELS):
        np.testing.assert_allclose(cnnx.run(recorded, data)["y"][0], expected, atol=1e-5)
    np.testing.assert_allclose(cnnx.run(recorded, expected)["y"][0], expected, atol=1e-5)
    actual = _run_identity(tmp_path, "N, 3, 8, 12", image_path, pixel_scale=scale)
    np.testing.assert_allclose(actual[0], expected.transpose(2, 0, 1), atol=1e-5)


@pytest.mark.parametrize(("factor", "is_rescaling"), [(1 / 255, True), (0.5, False)])
def test_requires_pixel_scale_unless_model_rescales(tmp_path, image_path, factor, is_rescaling):
    signature = "(float[N, 8, 12, 3] x) => (float[N, 8, 12, 3] y)"
    model = save_text_model(tmp_path / "m.onnx", signature, "y = Mul(x, k)", k=np.float32(factor))
    for data in (image_path, PIXELS):
        if is_rescaling:
            np.testing.assert_allclose(cnnx.run(model, data)["y"][0], PIXELS / 255, atol=1e-6)
        else:
            with pytest.raises(cnnx.CnnxError, match="Set `pixel_scale` to"):
                cnnx.run(model, data)
    assert ("Set --pixel-scale to" in run_cli("run", model, image_path).stderr) != is_rescaling


@pytest.mark.parametrize("scale", ["255", "0", "1..1", "imagenet", "nan", "1/0"])
def test_rejects_invalid_pixel_scale(tmp_path, image_path, scale):
    with pytest.raises(cnnx.CnnxError, match="pixel scale"):
        _run_identity(tmp_path, "N, 8, 12, 3", image_path, pixel_scale=scale)


@pytest.mark.parametrize("batch", ["N", "2"])
def test_reports_and_skips_unreadable_images(tmp_path, batch):
    directory = tmp_path / "photos"
    (directory / "more").mkdir(parents=True)
    for name, level in {"b.PNG": 10, "d.Jpg": 20, "more/e.png": 30, ".hidden.png": 40}.items():
        Image.new("L", (9, 9), level).save(directory / name)
    (directory / "a.jpg").write_bytes(b"")
    (directory / "c.png").write_bytes((directory / "b.PNG").read_bytes()[:45])
    (directory / "notes.txt").write_text("Taken in May.")
    model = save_identity_model(tmp_path, f"{batch}, 8, 8, 1", metadata=UNSCALED)

    result = run_cli("run", model, directory, "-o", tmp_path / "out.npz")

    assert result.exit_code == 2
    assert all(name in result.stdout for name in ("a.jpg", "c.png", "notes.txt"))
    saved = np.load(tmp_path / "out.npz")
    assert saved["y"][:, 0, 0, 0].tolist() == [10, 20, 30]
    assert list(saved["sample_files"]) == [
        str(directory / n) for n in ("b.PNG", "d.Jpg", "more/e.png")
    ]


def test_preserves_image_sizes_for_dynamic_input(tmp_path, image_path):
    Image.new("RGB", (5, 4)).save(tmp_path / "small.png")
    model = save_identity_model(tmp_path, "N, H, W, 3", metadata=UNSCALED)
    actual = cnnx.run(model, [image_path, tmp_path / "small.png"], tmp_path / "out.npz")
    assert {k: a.shape for k, a in actual.items()} == {"y/0": (8, 12, 3), "y/1": (4, 5, 3)}
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y/0"], PIXELS)


def test_rejects_oversized_image_before_decoding(tmp_path):
    (tmp_path / "vast.pgm").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(cnnx.CnnxError, match=r"vast.pgm.*exceeds limit"):
        _run_identity(tmp_path, "N, 8, 8, 1", tmp_path / "vast.pgm")


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (255, 0)])
def test_composites_transparent_image_on_contrasting_background(
    foreground, background, mode, channel_count, tmp_path
):
    pixels = np.full((8, 8, 4), foreground, "uint8")
    pixels[..., 3] = np.pad(np.full((4, 4), 255), 2)
    image = Image.fromarray(pixels)
    (image.quantize() if mode == "P" else image.convert(mode)).save(path := tmp_path / "a.png")
    model = save_identity_model(tmp_path, f"N, 8, 8, {channel_count}")
    actual = cnnx.run(model, path, pixel_scale="0..255")["y"][0]
    expected = np.where(pixels[..., 3:], foreground, background)
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape))
