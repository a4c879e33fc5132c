import json

import numpy as np
import pytest
from PIL import Image

import cnnx
from cnnx.data.processing_record import ProcessingRecord
from cnnx.evaluation.metrics import compute_wilson_interval
from tests.evaluation.datasets import save_image, save_score_model
from tests.model_builders import save_text_model

RNG = np.random.default_rng(0)
SCORES, LABELS = RNG.normal(size=(700, 8)).astype("float32"), RNG.integers(0, 8, 700)
SCORES[np.arange(700), LABELS] += 1.5
TOP1 = np.mean(SCORES.argmax(1) == LABELS)
TOP5 = np.mean((SCORES[np.arange(700), LABELS, None] < SCORES).sum(1) < 5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    ("successes", "count", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1))],
)
def test_wilson_interval_matches_published_values(successes, count, expected):
    assert compute_wilson_interval(successes, count) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("labels", [LABELS, LABELS.tolist(), LABELS[:, None], np.eye(8)[LABELS]])
def test_classification_metrics_match_numpy(labels, path):
    result = cnnx.evaluate(save_score_model(path, 8), SCORES, labels).models[0]
    predicted = SCORES.argmax(1)
    assert (result.top1, result.top5) == (TOP1, TOP5)
    assert result.top1_interval[0] < TOP1 < result.top1_interval[1]
    for index, metrics in enumerate(result.classes):
        assert metrics.precision == np.mean(LABELS[predicted == index] == index)
        assert metrics.recall == np.mean(predicted[index == LABELS] == index)
    assert result.confusion[2, 5] == np.sum((LABELS == 2) & (predicted == 5))
    confidences = np.exp(SCORES).max(1) / np.exp(SCORES).sum(1) * (predicted != LABELS)
    assert [e.sample for e in result.errors] == np.argsort(-confidences)[:24].tolist()


def test_models_with_different_batch_sizes_are_compared_on_the_same_samples(path, tmp_path):
    bias = np.float32([1, 0, 0, 0, 0, 0, 0, 0])
    signature = "(float[3, 8] x) => (float[3, 8] z)"
    biased = save_text_model(tmp_path / "b.onnx", signature, "z = Add(x, b)", b=bias)
    evaluation = cnnx.evaluate([save_score_model(path, 8), biased], SCORES, LABELS)
    predicted, second = (SCORES + bias).argmax(1), evaluation.models[1]
    agreement = np.mean(predicted == SCORES.argmax(1))
    assert evaluation.agreement == [[1, agreement], [agreement, 1]]
    assert (second.top1, second.agreement) == (np.mean(predicted == LABELS), agreement)
    assert second.drop == pytest.approx(TOP1 - second.top1)
    assert all(predicted[e.sample] != SCORES[e.sample].argmax() for e in evaluation.disagreements)
    with pytest.raises(cnnx.CnnxError, match="could be class scores or a regression"):
        cnnx.evaluate([biased, path], SCORES)
    unlabeled = cnnx.evaluate([path, biased], SCORES, task="classification").models[1]
    assert (unlabeled.top1, unlabeled.agreement) == (None, agreement)


@pytest.mark.parametrize("op", ["Sigmoid", "Identity"])
def test_single_score_is_a_binary_classifier(op, path):
    logits, labels = np.float32([[-2], [0.3], [0.2], [3], [-0.1]]), [0, 1, 0, 1, 1]
    evaluation = cnnx.evaluate(save_score_model(path, 1, f"y = {op}(x)"), logits, labels)
    assert evaluation.models[0].confusion == {(0, 0): 1, (0, 1): 1, (1, 0): 1, (1, 1): 2}
    assert evaluation.models[0].errors[0].predictions == ["1 (55.0%)"]
    assert any("logit" in note for note in evaluation.notes) == (op == "Identity")


@pytest.mark.parametrize(("k", "is_recorded"), [(5, False), (5, True), (3, True)])
def test_top_k_outputs_are_read_as_ranks(k, is_recorded, path):
    record = (
        ProcessingRecord(top=k, class_count=8, scores_output="x")
        if is_recorded
        else ProcessingRecord()
    )
    output = f"float[N, {k}] scores, int64[N, {k}] indices"
    save_score_model(path, 8, "scores, indices = TopK(x, k)", output, record.to_metadata(), k=[k])
    result = cnnx.evaluate(path, SCORES, LABELS).models[0]
    assert (result.top1, result.top5) == (TOP1, TOP5 if k == 5 else None)


def test_class_index_output_has_no_top5(path):
    save_score_model(path, 8, "y = ArgMax <axis = 1, keepdims = 0> (x)", "int64[N] y")
    result = cnnx.evaluate(path, SCORES, LABELS).models[0]
    assert (result.top1, result.top5, len(result.classes)) == (TOP1, None, 8)


def test_labels_select_the_probabilities_among_several_outputs(path):
    body, output = "r = Relu(n) y = Softmax(x)", "float[N, 8] r, float[N, 8] y"
    save_score_model(path, 8, f"n = Neg(x) {body}", output)
    assert cnnx.evaluate(path, SCORES, LABELS).models[0].top1 == TOP1
    assert cnnx.evaluate(path, SCORES, LABELS, output_name="r").models[0].top1 < 0.1


def test_nan_is_a_wrong_prediction(path):
    scores = np.float32([[np.nan, 0], [1, 0]])
    evaluation = cnnx.evaluate(save_score_model(path, 2), scores, [0, 0])
    assert (evaluation.models[0].top1, evaluation.models[0].top5) == (0.5, 0.5)
    assert "NaN" in evaluation.notes[0]
    regression = cnnx.evaluate(path, scores, [[0.5, 2], [3, 4]]).to_dict()
    assert json.loads(json.dumps(regression, allow_nan=False))["models"][0]["mae"] is None


@pytest.mark.parametrize("width", [1, 3])
def test_regression_metrics_match_numpy(width, path):
    values, targets = SCORES[:, :width], SCORES[:, -width:].astype("float64")
    evaluation = cnnx.evaluate(save_score_model(path, width), values, targets.squeeze())
    result, errors = evaluation.models[0], values - targets
    assert (evaluation.task, result.top1) == ("regression", None)
    assert result.mae == pytest.approx(np.abs(errors).mean())
    assert result.rmse == pytest.approx(np.sqrt(np.square(errors).mean()))


def compute_mean_iou(labels, predicted, classes):
    labels, predicted = labels[labels != 255], predicted[labels != 255]
    pairs = [(labels == index, predicted == index) for index in classes]
    return np.mean([np.sum(a & b) / np.sum(a | b) for a, b in pairs])


@pytest.mark.parametrize("encoding", ["indices", "one-hot", "channels-first"])
def test_mean_iou_omits_void_pixels_and_absent_classes(encoding, path):
    rng = np.random.default_rng(1)
    scores, masks = rng.normal(size=(5, 6, 7, 4)).astype("float32"), rng.integers(0, 3, (5, 6, 7))
    scores[..., 3], masks[:, 0] = -10, 255
    expected = compute_mean_iou(masks, scores.argmax(-1), range(3))
    labels = np.eye(256)[masks][..., :4] if encoding == "one-hot" else masks
    scores = np.moveaxis(scores, -1, 1) if encoding == "channels-first" else scores
    evaluation = cnnx.evaluate(save_score_model(path, str(scores.shape[1:])[1:-1]), scores, labels)
    assert evaluation.task == "segmentation"
    assert evaluation.models[0].mean_iou == pytest.approx(expected)


def test_black_and_white_mask_files_label_a_sigmoid_output(path, tmp_path):
    (tmp_path / "masks").mkdir()
    for name, level, white_rows in (("a", 255, 12), ("b", 0, 4)):
        save_image(tmp_path / "images" / f"{name}.jpg", (level,) * 3)
        mask = np.uint8(255) * (np.arange(16) < white_rows)[:, None].repeat(16, 1)
        Image.fromarray(mask).save(tmp_path / "masks" / f"{name}.png")
    save_score_model(path, "8, 8, 1", "y = Sigmoid(x)", metadata={"cnnx.pixel_scale": "-1..1"})
    result = cnnx.evaluate(path, tmp_path / "images", tmp_path / "masks").models[0]
    assert (result.pixel_accuracy, result.mean_iou) == (0.75, 0.6)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (None, {}, "has no labels"),
        (LABELS[1:], {}, "699 labels for 700 samples"),
        (LABELS + 1, {}, "is 8, but output 'y' has 8 classes"),
        (LABELS + 0.5, {}, "Pass class indices"),
        (np.full(700, np.nan), {}, "NaN or infinite"),
        (np.zeros((700, 3)), {}, r"match no output \(y: \[8\]\)"),
        (SCORES > 0, {}, "multi-label"),
        (SCORES, {"min_accuracy": 50}, "a regression, which has no accuracy"),
        (LABELS, {"classes": ["a", "b"]}, "2 class names .* has 8 classes"),
        (LABELS, {"output_name": "z"}, "No output is named 'z'"),
    ],
)
def test_invalid_labels_are_rejected(labels, options, message, path):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.evaluate(save_score_model(path, 8, "y = Sigmoid(x)"), SCORES, labels, **options)
