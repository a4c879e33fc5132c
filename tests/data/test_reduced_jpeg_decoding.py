import numpy as np
import pytest
from PIL import Image, ImageOps

from cnnx.data.images import ImageArray
from cnnx.data.pixel_scale import ImageLayout
from cnnx.data.processing_record import ResizeMode


@pytest.mark.parametrize("resize", ResizeMode)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_reduced_decoding_keeps_the_geometry_of_full_decoding(tmp_path, orientation, resize):
    # The size is just above a multiple of the reduction, 4, so the rounding is at its largest.
    y, x = np.mgrid[:145, :201]
    pixels = 128 + 60 * (np.sin(x / 11) + np.sin(y / 11))
    exif = Image.Exif()
    exif[0x0112] = orientation
    paths = [str(tmp_path / "reduced.jpg"), str(tmp_path / "full.png")]
    Image.fromarray(pixels.astype(np.uint8)).save(paths[0], quality=95, exif=exif)
    with Image.open(paths[0]) as image:
        ImageOps.exif_transpose(image).save(paths[1])
    actual, expected = ImageArray(paths, ImageLayout(12, 12, 1, -1), resize)[:].astype(int)
    # The filter gives a partial border pixel full weight. Ignoring the rounding gives 4 to 7.
    assert np.abs(actual - expected).mean() < 1
