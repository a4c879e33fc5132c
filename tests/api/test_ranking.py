"""`--top` on a model that contains a TopK node."""

import numpy as np
import pytest
import tensorflow as tf

import cnnx

LOGITS = 5 * np.eye(10, dtype="float32")[[8, 2]] + np.eye(10, dtype="float32")[[3, 9]]
CLASS_NAMES = list("abcdefghij")


def select_by_top_k(logits):
    return tf.math.top_k(tf.nn.softmax(logits), 3)


def select_before_softmax(logits):
    values, indices = tf.math.top_k(logits, 3)
    return 100 * tf.nn.softmax(values), tf.cast(indices, "float32")


def select_by_argsort(logits):
    indices = tf.argsort(logits, direction="DESCENDING")[:, :3]
    return tf.gather(logits, indices, batch_dims=1), tf.cast(indices, "uint8")


def export_selector(select, path, output_names=("scores", "indices")):
    def call(logits):
        return dict(zip(output_names, select(logits), strict=False))

    cnnx.export(
        tf.function(call, input_signature=[tf.TensorSpec((None, 10))], autograph=False), path
    )
    return path


@pytest.mark.parametrize("select", [select_by_top_k, select_before_softmax, select_by_argsort])
def test_top_uses_indices_of_sorted_scores(select, tmp_path):
    model = export_selector(select, tmp_path / "m.onnx")
    (results,) = cnnx.Stream(model, LOGITS, top=2, classes=CLASS_NAMES)
    assert list(results.top) == ["scores"]
    assert results.top["scores"].classes.tolist() == [[8, 3], [2, 9]]
    assert results.top["scores"].names == [["i", "d"], ["c", "j"]]
    np.testing.assert_array_equal(results.top["scores"].scores, results.outputs["scores"][:, :2])


def test_sorted_scores_without_indices_are_not_ranked(tmp_path):
    model = export_selector(select_by_top_k, tmp_path / "m.onnx", ["scores"])
    with pytest.raises(cnnx.CnnxError, match="'scores' is already sorted"):
        cnnx.run(model, LOGITS, top=1)


def test_class_names_must_cover_all_classes(tmp_path):
    with pytest.raises(cnnx.CnnxError, match=r"3 class names.*top-k of 10 classes"):
        cnnx.run(
            export_selector(select_by_top_k, tmp_path / "m.onnx"), LOGITS, classes=CLASS_NAMES[:3]
        )
