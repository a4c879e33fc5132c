"""`quantize` reads labels and predictions as `evaluate` does."""

import numpy as np
import pytest

import cnnx
from tests.evaluation.datasets import save_score_model

RNG = np.random.default_rng(0)
WEIGHTS = (np.eye(4) + RNG.normal(0, 0.1, (4, 4))).astype("float32")
IMAGES, VECTORS = RNG.normal(size=(10, 4, 6, 6)).astype("float32"), RNG.normal(size=(60, 4))


def test_void_pixels_of_a_channels_first_output_are_ignored(tmp_path, out):
    kernel = WEIGHTS[..., None, None]
    model = save_score_model(tmp_path / "m.onnx", "4, 6, 6", "y = Conv(x, w)", w=kernel)
    masks = IMAGES.argmax(1)
    masks[:, :2] = 255
    drop = cnnx.quantize(model, out, IMAGES, masks, 100, allow_slower=True).drop
    before, after = cnnx.evaluate([model, out], IMAGES, masks).models
    assert 0.8 < before.pixel_accuracy == pytest.approx(drop.before / 100)
    assert after.pixel_accuracy == pytest.approx(drop.after / 100)


def test_labels_apply_to_the_best_of_ranked_classes(tmp_path, out):
    body, output = "z = MatMul(x, w) s, i = TopK(z, k)", "float[N, 2] s, int64[N, 2] i"
    model = save_score_model(tmp_path / "m.onnx", 4, body, output, w=WEIGHTS, k=[2])
    report = cnnx.quantize(model, out, VECTORS, VECTORS.argmax(1), 50, allow_slower=True)
    assert report.drops[1].metric == "top-1 accuracy" and report.drops[1].before > 70
    notes = cnnx.verify(out, model, VECTORS).notes
    assert any("top-1 agreement of 'i'" in note for note in notes)


def test_regression_targets_of_batches_select_the_relative_error(tmp_path, out):
    model = save_score_model(tmp_path / "m.onnx", 4, "y = MatMul(x, w)", w=WEIGHTS)
    report = cnnx.quantize(model, out, iter([(VECTORS, VECTORS)]), max_drop=10, allow_slower=True)
    assert report.drop.metric == "relative error"


@pytest.mark.parametrize("has_labels", [False, True])
def test_data_is_required_unless_the_labels_name_images(has_labels, tmp_path, out):
    np.save(labels := tmp_path / "labels.npy", np.arange(4))
    with pytest.raises(cnnx.CnnxError, match="Pass `data`"):
        cnnx.quantize(
            save_score_model(tmp_path / "m.onnx", 4), out, labels=labels if has_labels else None
        )
