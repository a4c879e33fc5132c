"""An exported Keras model computes the same function as `model.predict`."""

import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import cnnx
from tests.helpers import run_onnxruntime
from tests.sources.model_files import (
    IMAGE_SHAPE,
    IMAGES,
    assert_output_close,
    build_keras_model,
    write_file,
)

PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 9, 11, 3)).astype("float32")
UNTRANSLATABLE_MODEL = """
import keras
import tensorflow as tf
from tests.sources.model_files import build_keras_model as keras_model

class Classifier(keras.Model):
    def {method}(self, data):
        return {expression}

def build():
    base = keras_model()
    return Classifier(base.input, base.output)
"""


class PipelineModel(keras.Model):
    """The interface of KerasHub's base class for tasks."""

    def preprocess_samples(self, x):
        return x if self.preprocessor is None else self.preprocessor(x)

    def predict(self, x, **options):
        return super().predict(self.preprocess_samples(x), **options)

    predict.__module__ = preprocess_samples.__module__ = "keras_hub.src.utils.pipeline_model"


@pytest.fixture
def task():
    base = build_keras_model()
    model = PipelineModel(base.input, base.output)
    layers = [keras.layers.Resizing(*IMAGE_SHAPE[:2]), keras.layers.Rescaling(1 / 255)]
    model.preprocessor = keras.layers.Pipeline(layers)
    return model


def build_with_predict_step(library):
    class LibraryClassifier(library.Model):
        def predict_step(self, data):
            logits = super().predict_step(data / 255)
            return {"scores": tf.nn.softmax(logits), "label": tf.argmax(logits, 1)}

    base = build_keras_model(library)
    return LibraryClassifier(base.input, base.output)


def test_preprocessor_is_exported(task, out):
    cnnx.export(task, out)
    assert_output_close(out, task.predict(IMAGES * 99, verbose=0), IMAGES * 99)


def test_shape_applies_to_input_of_preprocessor(task, out):
    cnnx.export(task, out, shape=("N", "H", "W", 3))
    assert_output_close(out, task.predict(PIXELS, verbose=0), PIXELS)


def test_inner_output_keeps_preprocessor(task, out):
    cnnx.export(task, out, outputs="features", shape=(None, 9, 11, 3))
    features = keras.Model(task.input, task.get_layer("features").output)
    assert_output_close(out, features(task.preprocessor(PIXELS)), PIXELS)


def test_task_without_preprocessor_matches_call(task, out):
    task.preprocessor = None
    assert not any("predict" in note for note in cnnx.export(task, out).notes)
    assert_output_close(out, task(IMAGES))


def test_call_only_is_recorded_and_differs_from_predict(task, out):
    cnnx.export(task, out, call_only=True)
    assert_output_close(out, task(IMAGES))
    assert cnnx.verify(out, task).passed
    cnnx.export(build_keras_model(), out)
    assert not cnnx.verify(out, task).passed


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_predict_step_is_exported(library, out):
    model = build_with_predict_step(library)
    report = cnnx.export(model, out)
    expected = model.predict(IMAGES * 99, verbose=0)
    for spec, actual in zip(report.outputs, run_onnxruntime(out, IMAGES * 99), strict=True):
        np.testing.assert_allclose(actual, expected[spec.name], atol=1e-6)
    cnnx.export(model, out, outputs="label")
    assert_output_close(out, expected["label"], IMAGES * 99)


def test_layer_inside_predict_step_needs_call_only(out):
    model = build_with_predict_step(keras)
    with pytest.raises(cnnx.CnnxError, match=r"(?s)'features' is inside.*call_only=True"):
        cnnx.export(model, out, outputs="features")
    assert cnnx.export(model, out, outputs="features", call_only=True).passed


def test_exports_predict_step_of_subclassed_model_with_two_inputs(out):
    class Difference(keras.Model):
        def call(self, inputs):
            return inputs[0] - inputs[1]

        def predict_step(self, data):
            return abs(super().predict_step(data))

    model, inputs = Difference(), [IMAGES, IMAGES[::-1]]
    cnnx.export(model, out, data=inputs)
    assert_output_close(out, model.predict(inputs, verbose=0), *inputs)


@pytest.mark.parametrize(
    ("method", "expression"),
    [
        ("predict_step", "tf.math.bessel_i0(self(data))"),
        ("predict_step", "self(data).numpy()"),
        ("predict_step", "tf.strings.as_string(self(data))"),
        ("predict", "super().predict(data).argmax(1)"),
    ],
)
def test_rejection_suggests_working_call_only_command(
    method, expression, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_file(
        tmp_path / "net.py", UNTRANSLATABLE_MODEL.format(method=method, expression=expression)
    )
    result = cli("export", "net.py")
    assert result.exit_code == 2
    assert not (tmp_path / "net.onnx").exists()
    command = shlex.split(result.stderr.splitlines()[-1])
    assert command == ["cnnx", "export", "net.py", "--call-only"]
    assert cli(*command[1:]).exit_code == 0
    assert_output_close("net.onnx", build_keras_model()(IMAGES))
