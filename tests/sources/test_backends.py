"""Export a transferred model, and verify it against its original. Both run on TensorFlow here."""

import pickle
import threading

import keras
import numpy as np
import pytest
from keras import layers, ops

import cnnx
from cnnx.api.backend_process.protocol import SerializedReproducer
from cnnx.sources.keras.backends.diagnosis import describe_backend_difference
from cnnx.sources.keras.backends.model_server import ModelServer
from cnnx.sources.keras.backends.pickling import serialize_value
from cnnx.sources.keras.backends.remote_model import RemoteModel

SAMPLES = np.random.default_rng(0).normal(size=(4, 6, 6, 2)).astype("float32")


def transfer_model(model, backend="torch"):
    server = ModelServer(model)

    def send_request(*arguments):
        return server.handle_request(*pickle.loads(serialize_value(arguments)))

    return RemoteModel(server.payload, backend, send_request)


def build_model(model_class=keras.Model):
    keras.utils.set_random_seed(0)
    image = keras.Input((6, 6, 2), name="image")
    features = layers.Conv2D(3, 3, name="conv")(layers.RandomFlip()(image))
    pooled = layers.GlobalAveragePooling2D(name="pool")(features * 2)
    return model_class(image, layers.Dense(2, name="head")(pooled))


class DoublingModel(keras.Model):
    def predict_step(self, data):
        return 2 * super().predict_step(data)


@pytest.mark.parametrize(
    "options",
    [
        {"nchw": True},
        {"outputs": "pool"},
        {"inputs": "conv"},
        {"shape": (1, 7, 8, 2)},
        {"call_only": True, "data": SAMPLES},
    ],
    ids=str,
)
def test_expected_outputs_come_from_original(options, out):
    model = build_model()
    remote = transfer_model(model)
    assert "compared with the model's on the torch" in str(
        cnnx.export(remote, out, **options).notes
    )
    name = "conv" if "outputs" in options else "head"
    model.get_layer(name).bias.assign_add(ops.full_like(model.get_layer(name).bias, 0.01))
    assert not cnnx.verify(out, remote).passed
    assert f"The cause is layer {name!r}" in describe_backend_difference(remote)


def test_float16_output_may_round_differently(out):
    dense = layers.Dense(3, activation="softmax", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((4,)), dense])
    remote = transfer_model(model)
    model.predict_on_batch = lambda x: np.nextafter(model(x).numpy(), np.float16(1))
    assert cnnx.export(remote, out).passed


def test_predict_step_is_exported_and_rejected_on_jax(out):
    model = build_model(DoublingModel)
    cnnx.export(transfer_model(model), out)
    (actual,) = cnnx.Session(out).run({"image": SAMPLES}).values()
    np.testing.assert_allclose(actual, 2 * model(SAMPLES, training=False), atol=1e-5)
    with pytest.raises(cnnx.CnnxError, match=r"(?s)JAX's stateless signature.*call_only=True"):
        cnnx.export(transfer_model(build_model(DoublingModel), "jax"), out)


def test_layer_that_tensorflow_cannot_trace_is_named(out):
    class Direct(keras.Layer):
        def call(self, x):
            return x.unsqueeze(1)

        def compute_output_shape(self, input_shape):
            return input_shape[0], 1, *input_shape[1:]

    model = keras.Sequential([keras.Input((4,)), Direct(name="direct")])
    with pytest.raises(cnnx.CnnxError, match=r"'direct' \(Direct\) cannot run.*not with torch"):
        cnnx.export(transfer_model(model), out)


def test_tensorflow_op_names_are_rejected(out):
    with pytest.raises(cnnx.CnnxError, match="has no TensorFlow ops"):
        cnnx.export(transfer_model(model := build_model()), out, outputs=f"{model.name}/pool/Mean")


def test_random_layer_is_rejected(out):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.GaussianNoise(1, name="noise")(inputs, training=True))
    with pytest.raises(cnnx.CnnxError, match="'noise' draws random numbers"):
        cnnx.export(transfer_model(model), out)


def test_unpicklable_attribute_is_named():
    model = build_model()
    model.get_layer("head").lock = threading.Lock()
    with pytest.raises(cnnx.CnnxError, match=r"Cannot copy layer 'head'.*lock"):
        ModelServer(model)


def test_unbuilt_model_is_rejected():
    with pytest.raises(cnnx.CnnxError, match="never built"):
        ModelServer(keras.Sequential([layers.Dense(2)]))


def test_copy_of_deep_model_keeps_shared_layers():
    shared = layers.Dense(2)
    inputs = outputs = keras.Input((2,))
    for _ in range(150):
        outputs = layers.ReLU()(outputs)
    model = keras.Model(inputs, shared(shared(outputs)))
    copied = transfer_model(model).model
    assert len(copied.weights) == 2 and copied.weights[0] is not model.weights[0]
    np.testing.assert_array_equal(copied(SAMPLES[:, 0, 0]), model(SAMPLES[:, 0, 0]))


def test_request_uses_given_state_and_preserves_callers_state():
    model = keras.Sequential([keras.Input((6, 2), batch_size=4), layers.GRU(3, stateful=True)])
    server, (variable,) = ModelServer(model), model.layers[0].states
    index = next(index for index, item in enumerate(server._objects) if item is variable)
    state = {index: np.ones((4, 3), "float32")}
    outputs, next_state = server.handle_request("predict", state, SAMPLES[:, 0], False)
    assert not variable.numpy().any()
    np.testing.assert_array_equal(next_state[index], outputs)
    variable.assign(state[index])
    np.testing.assert_allclose(outputs, model(SAMPLES[:, 0]), atol=1e-6)


def test_serialized_reproducer_saves_same_files(tmp_path, out):
    cnnx.export(model := build_model(), out)
    model.get_layer("conv").bias.assign(ops.ones(3))
    reproducer = cnnx.verify(out, model, repro=tmp_path / "expected.onnx").reproducer
    serialized = pickle.loads(serialize_value(SerializedReproducer.from_reproducer(reproducer)))
    serialized.save(tmp_path / "actual.onnx")
    assert (tmp_path / "actual.onnx").read_bytes() == (tmp_path / "expected.onnx").read_bytes()
    assert np.load(tmp_path / "actual.inputs.npz").keys() == reproducer.inputs.keys()
