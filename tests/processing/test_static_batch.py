import numpy as np
from PIL import Image

import cnnx
from tests.processing.networks import save_identity_network


def test_run_gives_one_row_per_image_at_a_static_batch_size(tmp_path, out):
    source = save_identity_network(tmp_path / "in.onnx", "2, 8, 8, 1")
    cnnx.optimize(source, out, image_input=True, pixel_scale="0..255")
    (directory := tmp_path / "images").mkdir()
    for index in range(3):
        Image.new("L", (10 + index, 20), index).save(directory / f"{index}.png")
    expected = np.broadcast_to(np.arange(3).reshape(3, 1, 1, 1), (3, 8, 8, 1))
    np.testing.assert_allclose(cnnx.run(out, directory)["y"], expected, atol=1e-5)
