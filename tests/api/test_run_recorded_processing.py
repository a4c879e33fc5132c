"""`cnnx run` on files that record their own preprocessing and post-processing."""

import numpy as np
import pytest
from PIL import Image

import cnnx
from cnnx.data.processing_record import ImageInput, ProcessingRecord
from tests.model_builders import run_cli, save_text_model

COLORS = ("red", "green", "blue")
IMAGE_INPUT = ImageInput("x", 8, 8, 3, pixel_scale="0..1")
LABELS_NODE = """
    names = Constant<value = string[3] {"red", "green", "blue"}>()
    labels = Gather(names, ids)
"""


def _save_classifier(directory, outputs, body, **fields):
    """The score of each class is the mean of its channel."""
    record = ProcessingRecord(
        IMAGE_INPUT, classes=COLORS, class_count=3, scores_output="y", **fields
    )
    return save_text_model(
        directory / "m.onnx",
        f"(uint8[N, H, W, 3] x) => ({outputs})",
        f"f = Cast<to = 1>(x) p = Div(f, max) {body} {LABELS_NODE}",
        record.to_metadata(),
        max=np.float32(255),
        axes=np.int64([1, 2]),
        k=np.int64([fields.get("top", 1)]),
    )


@pytest.fixture
def model(tmp_path):
    outputs = "float[N, 2] scores, int64[N, 2] ids, string[N, 2] labels"
    body = "y = ReduceMean<keepdims = 0>(p, axes) scores, ids = TopK(y, k)"
    return _save_classifier(tmp_path, outputs, body, top=2, rename={"indices": "ids"})


@pytest.fixture
def directory(tmp_path):
    (path := tmp_path / "images").mkdir()
    for index in range(9):
        color = tuple(np.roll([255, 51, 0], index).tolist())
        Image.new("RGB", (5 + index, 20 - index), color).save(path / f"{index}.png")
    return path


def test_prints_labels_of_images_of_any_size_without_flags(model, directory):
    result = run_cli("run", model, directory, "--threads", "2")
    assert result.exit_code == 0
    assert "0.png: red (1.000), green (0.200)\n" in result.stdout
    assert "8.png: blue (1.000), red (0.200)\n" in result.stdout


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".json"])
def test_writes_labels(model, directory, tmp_path, suffix):
    actual = cnnx.run(model, directory, path := tmp_path / f"out{suffix}")
    assert actual["labels"][:, 0].tolist() == list(COLORS) * 3
    assert "green" in (np.load(path)["labels"] if suffix == ".npz" else path.read_text())


def test_ranks_full_scores_with_recorded_classes(tmp_path, directory):
    body = "y = ReduceMean<keepdims = 0>(p, axes) best, ids = TopK(y, k)"
    model = _save_classifier(tmp_path, "float[N, 3] y, string[N, 1] labels", body)
    (results,) = cnnx.Stream(model, directory / "1.png")
    assert results.top["y"].names == [["green", "blue", "red"]]


def test_does_not_rank_per_pixel_classes(tmp_path, directory):
    outputs = "float[N, H, W, 3] y, string[N, H, W, 1] labels"
    model = _save_classifier(tmp_path, outputs, "y = Identity(p) best, ids = TopK(y, k)")
    (results,) = cnnx.Stream(model, directory / "1.png")
    assert results.top == {}
    assert set(results.outputs["labels"].flat) == {"green"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pixel_scale": "0..1"}, "Omit `pixel_scale`"),
        ({"resize": "letterbox"}, "Omit `resize`"),
        ({"classes": ["a", "b"]}, "2 class names"),
    ],
)
def test_rejects_options_that_conflict_with_the_file(model, directory, options, message):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.run(model, directory, **options)
