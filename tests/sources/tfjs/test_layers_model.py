"""TensorFlow.js layers models, as written by its converter and by TensorFlow.js itself."""

import json
import zipfile

import h5py
import keras
import numpy as np
import onnx
import pytest
import tf_keras

import cnnx
from tests.sources.model_files import IMAGES, assert_output_close
from tests.sources.tfjs.model_writer import (
    create_layer,
    encode_weight,
    write_model,
    write_tfjs_sequential,
)

SEQUENCES = IMAGES[:, 0]
VECTORS = IMAGES[:, 0, 0]


def build_nested_model(library):
    layers, inputs = library.layers, library.Input(SEQUENCES.shape[1:])
    block = library.Sequential([layers.Dense(3, name="dense"), layers.BatchNormalization()])
    x = layers.Bidirectional(layers.GRU(3, return_sequences=True), "sum")(block(inputs * 2))
    shared = layers.Dense(3, name="shared", kernel_regularizer="l2")
    model = library.Model(inputs, shared(shared(layers.MultiHeadAttention(1, 3)(x, inputs))))
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.1, 0.6, weight.shape) for weight in model.weights])
    return model


def convert_hdf5(model, directory):
    model.save(str(directory / "m.h5"))
    with h5py.File(directory / "m.h5") as file:
        groups = file["model_weights"].values()
        weights = {n.removesuffix(":0"): g[n][()] for g in groups for n in g.attrs["weight_names"]}
        config, version = json.loads(file.attrs["model_config"]), file.attrs["keras_version"]
    return write_model(directory, {"model_config": config, "keras_version": version}, weights)


def convert_archive(model, directory):
    def remove_modules(entry):
        return {key: x for key, x in entry.items() if key not in ("module", "registered_name")}

    model.save(str(directory / "m.keras"))
    with (
        zipfile.ZipFile(directory / "m.keras") as archive,
        h5py.File(archive.extract("model.weights.h5", directory)) as file,
    ):
        file.visit((names := []).append)
        weights = {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
        topology = json.loads(archive.read("metadata.json"))
        topology["model_config"] = json.loads(
            archive.read("config.json"), object_hook=remove_modules
        )
    return write_model(directory, topology, weights)


def create_dense(name, units, input_size=None, activation="linear"):
    initializer = {"class_name": "VarianceScaling", "config": {"distribution": "normal"}}
    arguments = {"kernel_initializer": initializer, "activity_regularizer": None, "dtype": None}
    arguments |= {"batch_input_shape": input_size and [None, input_size], "use_bias": False}
    return create_layer("Dense", name, units=units, activation=activation, **arguments)


@pytest.mark.parametrize("convert_model", [convert_hdf5, convert_archive])
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_converted_model_matches_keras(library, convert_model, tmp_path, out):
    model = build_nested_model(library)
    cnnx.export(convert_model(model, tmp_path), out)
    assert_output_close(out, model(SEQUENCES), SEQUENCES)


def test_teachable_machine_zip_with_nested_sequentials(tmp_path, out):
    first, second = np.random.default_rng(0).normal(0, 4, (2, 3, 3)).astype("float32")
    layers = [
        create_layer("Sequential", "base", layers=[create_dense("dense_Dense1", 3, 3, "relu6")]),
        create_layer("Sequential", "head", layers=[create_dense("dense_Dense2", 3, 3)]),
    ]
    write_tfjs_sequential(
        tmp_path, layers, {"dense_Dense2/kernel": second, "dense_Dense1/kernel": first}
    )
    files = list(tmp_path.iterdir())
    with zipfile.ZipFile(tmp_path / "tm.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("my_model/metadata.json", '{"labels": ["a", "b", "c"]}')
        for file in files:
            archive.write(file, f"my_model/{file.name}")
    cnnx.export(tmp_path / "tm.zip", out)
    assert_output_close(out, (VECTORS @ first).clip(0, 6) @ second, VECTORS)
    assert cnnx.verify(out, tmp_path / "model.json").passed


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16"])
@pytest.mark.parametrize("offset", [0, 1])
def test_quantized_weight_keeps_its_dtype(dtype, offset, tmp_path, out):
    kernel = np.random.default_rng(0).normal(offset, 0.1, (3, 128))
    layers = [create_dense("dense", 128, 3)]
    source = write_tfjs_sequential(tmp_path, layers, {"dense/kernel": kernel}, dtype)
    cnnx.export(source, out, optimize=False)
    assert_output_close(out, VECTORS @ encode_weight("", kernel, dtype)[2], VECTORS)
    arrays = map(onnx.numpy_helper.to_array, onnx.load(out).graph.initializer)
    assert [array.dtype for array in arrays if array.size == kernel.size] == [dtype]


def test_bilinear_upsampling_samples_like_tfjs(tmp_path, out):
    arguments = {"size": [1, 2], "interpolation": "bilinear", "batch_input_shape": [None, 1, 2, 1]}
    layers = [create_layer("UpSampling2D", "up", **arguments), create_dense("dense", 1)]
    cnnx.export(write_tfjs_sequential(tmp_path, layers, {"dense/kernel": [[1.0]]}), out)
    x, expected = np.float32([0, 4]), np.float32([0, 2, 4, 4])  # Keras gives 0, 1, 3, 4.
    assert_output_close(out, expected.reshape(1, 1, 4, 1), x.reshape(1, 1, 2, 1))


KERNEL = np.eye(3)
CUSTOM_LAYER = create_layer("PixelShuffle", "shuffle")
BYTECODE = create_layer("Lambda", "f", function=["4wE=", None, None], function_type="lambda")
INVALID_MODELS = {
    "missing": ([], {"other/kernel": KERNEL}, "no weight 'dense/kernel'"),
    "unused": ([], {"dense/kernel": KERNEL, "dense/bias": [1.0]}, "no layer has.*dense/bias"),
    "shape": ([], {"dense/kernel": np.ones((3, 4))}, r"shape \(3, 4\), but its layer needs"),
    "ambiguous": ([], {"a/dense/kernel": KERNEL, "b/dense/kernel": KERNEL}, "may be any of"),
    "huge": ([create_dense("huge", 10**12)], {"dense/kernel": KERNEL}, "more parameters than"),
    "custom": ([CUSTOM_LAYER], {"dense/kernel": KERNEL}, "requires the class PixelShuffle"),
    "bytecode": ([BYTECODE], {"dense/kernel": KERNEL}, "contains Python bytecode"),
}


@pytest.mark.parametrize(
    ("layers", "weights", "message"), INVALID_MODELS.values(), ids=INVALID_MODELS
)
def test_invalid_model_is_rejected(layers, weights, message, tmp_path, out):
    source = write_tfjs_sequential(tmp_path, [create_dense("dense", 3, 3), *layers], weights)
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.export(source, out)


def test_keras3_layer_larger_than_the_shards_is_rejected(tmp_path, out):
    layers = [create_layer("InputLayer", "x", batchInputShape=[None, 3])]
    layers.append(create_layer("Dense", "dense", units=10**12))
    config = create_layer("Sequential", "model", layers=layers)
    topology = {"keras_version": "3.8.0", "model_config": config}
    with pytest.raises(cnnx.CnnxError, match="more parameters than the 9 in its shards"):
        cnnx.export(write_model(tmp_path, topology, {"dense/kernel": KERNEL}), out)
