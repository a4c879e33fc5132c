import numpy as np
import pytest

import cnnx
from tests.helpers import count_file_ops, run_onnxruntime
from tests.model_builders import save_text_model
from tests.processing.networks import CLASSES, save_classifier

LOGITS = np.float32([[0, 3, -1, 2, 1], [-900, -800, 0, -700, -1000]])
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)
DECOMPOSED_SOFTMAX = """e = Exp(x)
    axes = Constant<value_ints = [1]>()
    total = ReduceSum(e, axes)
    y = Div(e, total)"""


def _save_head(directory, body="y = Identity(x)", shape="N, 5"):
    return save_text_model(directory / "in.onnx", f"(float[{shape}] x) => (float[{shape}] y)", body)


@pytest.mark.parametrize(
    "body", ["y = Identity(x)", "y = Softmax(x)", "y = LogSoftmax(x)", DECOMPOSED_SOFTMAX]
)
def test_softmax_is_applied_once(tmp_path, out, body):
    cnnx.optimize(_save_head(tmp_path, body), first := tmp_path / "first.onnx", softmax=True)
    cnnx.optimize(first, out, softmax=True)
    for path in (first, out):
        np.testing.assert_allclose(run_onnxruntime(path, LOGITS)[0], PROBABILITIES, atol=1e-6)
        assert count_file_ops(path)["Softmax"] <= 1


def test_top_classes_keep_their_order_in_a_saturated_softmax(tmp_path, out):
    report = cnnx.optimize(_save_head(tmp_path), out, softmax=True, top=3, classes=CLASSES)
    expected = ["scores: float32[N, 3]", "indices: int64[N, 3]", "labels: string[N, 3]"]
    assert list(map(str, report.outputs)) == expected
    scores, indices, labels = run_onnxruntime(out, LOGITS)
    assert indices.tolist() == [[1, 3, 4], [2, 3, 1]]
    assert labels.tolist() == [["bee", "dog", "éland"], ["cat", "dog", "bee"]]
    np.testing.assert_allclose(scores, np.take_along_axis(PROBABILITIES, indices, 1), atol=1e-6)


def test_classes_without_top_add_the_best_label(tmp_path, out):
    (path := tmp_path / "classes.txt").write_text("\n".join(CLASSES), "utf-8")
    cnnx.optimize(_save_head(tmp_path), out, classes=path)
    scores, labels = run_onnxruntime(out, LOGITS)
    assert (scores.tolist(), labels.tolist()) == (LOGITS.tolist(), [["bee"], ["cat"]])


def test_single_sigmoid_is_two_classes(tmp_path, out):
    cnnx.optimize(_save_head(tmp_path, "y = Sigmoid(x)", "N, 1"), out, top=1, classes=["no", "yes"])
    scores, _, labels = run_onnxruntime(out, np.log(np.float32([[4], [1 / 9]])))
    assert labels.tolist() == [["yes"], ["no"]]
    np.testing.assert_allclose(scores, [[0.8], [0.9]], atol=1e-6)


@pytest.mark.parametrize(("shape", "axis"), [("N, 3, 8, 8", 1), ("N, 8, 8, 3", 3)])
def test_class_axis_follows_the_layout(tmp_path, out, shape, axis):
    cnnx.optimize(_save_head(tmp_path, shape=shape), out, top=1)
    x = np.random.default_rng(0).random((2, *map(int, shape.split(",")[1:])), np.float32)
    np.testing.assert_array_equal(run_onnxruntime(out, x)[1], x.argmax(axis, keepdims=True))


def test_renames_apply_together_and_extend_earlier_ones(tmp_path, out):
    first = tmp_path / "first.onnx"
    report = cnnx.optimize(_save_head(tmp_path), first, rename=["x=y", "y=x"])
    assert [spec.name for spec in (*report.inputs, *report.outputs)] == ["y", "x"]
    report = cnnx.optimize(first, out, top=2, rename={"y": "logits", "indices": "classes"})
    names = [spec.name for spec in (*report.inputs, *report.outputs)]
    assert names == ["logits", "scores", "classes"]
    assert cnnx.verify(out, tmp_path / "in.onnx").passed


@pytest.mark.parametrize(
    ("last_op", "class_count", "options", "message"),
    [
        ("Identity", 5, {"top": 6}, "exceeds the 5 classes"),
        ("Identity", 5, {"top": 0}, "must be at least 1"),
        ("Identity", 5, {"top": 1.5}, "must be an integer"),
        ("Identity", 4, {"classes": CLASSES}, "5 class names, but output y"),
        ("Identity", 5, {"classes": []}, "has no names"),
        ("Identity", 1, {"top": 1}, "is not a sigmoid"),
        ("Sigmoid", 1, {"softmax": True}, "its softmax would be 1"),
        ("Identity", 5, {"rename": {"z": "a"}}, "inputs and outputs are x, y"),
        ("Identity", 5, {"rename": {"x": "y"}}, "would be named 'y'"),
        ("Identity", 5, {"rename": ["x"]}, "Pass two names"),
        ("Identity", 5, {"rename": ["x=a", "x=b"]}, "names 'x' twice"),
    ],
)
def test_invalid_options_write_nothing(tmp_path, out, last_op, class_count, options, message):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.optimize(save_classifier(tmp_path / "in.onnx", last_op, class_count), out, **options)
    assert not out.exists()
