"""Keras files with Lambdas and op layers, as notebooks save them."""

import base64
import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import cnnx
from tests.helpers import run_cli_subprocess
from tests.sources.model_files import IMAGE_SHAPE, IMAGES, assert_output_close, write_file

LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
SUFFIXES = pytest.mark.parametrize("suffix", [".keras", ".h5"])


def define_lambda(source, **namespace):
    """Return a function of a module that is not loaded during the export."""
    return eval(source, {"__name__": "notebook", "tf": tf, "np": np, **namespace})


def save_model(library, path, *layers):
    """Save the chain of `layers`, and return its output for `IMAGES`."""
    x = image = library.Input(IMAGE_SHAPE)
    for layer in layers:
        x = layer(x)
    model = library.Model(image, x)
    model.save(str(path))
    return np.asarray(model(tf.constant(IMAGES)))


def edit_lambda(path, edit_arguments):
    with h5py.File(path, "a") as file:
        config = json.loads(file.attrs["model_config"])
        edit_arguments(config["config"]["layers"][1]["config"])
        file.attrs["model_config"] = json.dumps(config)


def test_lambda_that_uses_tf_exports_from_the_command_line(tmp_path, out):
    layer = keras.layers.Lambda(lambda x: tf.math.l2_normalize(x, axis=1))
    expected = save_model(keras, source := tmp_path / "m.keras", keras.layers.Dense(3), layer)
    result = run_cli_subprocess("export", source, "--trust", "-o", out)
    assert result.returncode == 0, result.stderr
    assert_output_close(out, expected)


@SUFFIXES
@LIBRARIES
def test_lambdas_get_notebook_imports_defaults_and_closures(library, suffix, tmp_path, out):
    namespace = {"K": tf_keras.backend, "keras": library}
    sources = [
        "lambda x: tf.nn.l2_normalize(x, 1) * np.float32(np.pi)",
        "lambda x, axes=(1, 2): K.mean(keras.activations.relu(x), axes)",
        "(lambda factor: lambda x: tf.concat([tf.abs(x - i) * factor for i in range(2)], 1))(3.0)",
    ]
    layers = [library.layers.Lambda(define_lambda(source, **namespace)) for source in sources]
    layers.append(
        library.layers.Lambda(
            define_lambda("lambda x, bounds: x[:, slice(*bounds)]"),
            output_shape=define_lambda("lambda shape: (shape[0], int(np.sqrt(4)))"),
            arguments={"bounds": (1, 3)},
        )
    )
    expected = save_model(library, source := tmp_path / f"m{suffix}", *layers)
    cnnx.export(source, out, trust=True)
    assert_output_close(out, expected)


@LIBRARIES
def test_missing_global_is_named_and_read_from_custom_objects(library, tmp_path, out):
    layer = library.layers.Lambda(define_lambda("lambda x: x * GAIN", GAIN=2), name="gain")
    save_model(library, source := tmp_path / "m.keras", layer)
    with pytest.raises(cnnx.CnnxError, match=r"(?s)Lambda 'gain'.*\{'GAIN': \.\.\.\}"):
        cnnx.export(source, out, trust=True)
    custom_file = write_file(tmp_path / "custom.py", "custom_objects = {'GAIN': 2}")
    cnnx.export(source, out, trust=True, custom_objects=custom_file)
    assert_output_close(out, 2 * IMAGES)


def test_bytecode_of_another_python_is_rejected_and_can_be_replaced(tmp_path, out):
    def set_python312_opcode(arguments):
        code = bytearray(base64.b64decode(arguments["function"]["config"]["code"]))
        code[26] = 151
        arguments["function"]["config"]["code"] = base64.b64encode(code).decode()

    layer = keras.layers.Lambda(lambda x: -x, name="negation")
    save_model(keras, source := tmp_path / "m.h5", layer)
    edit_lambda(source, set_python312_opcode)
    with pytest.raises(cnnx.CnnxError, match=r"(?s)another Python version.*\{'negation': lambda"):
        cnnx.export(source, out, trust=True)
    cnnx.export(source, out, custom_objects={"negation": lambda x: -x})
    assert_output_close(out, -IMAGES)


@SUFFIXES
@LIBRARIES
def test_lambda_of_preprocess_input_needs_no_trust(library, suffix, tmp_path, out):
    applications, create_lambda = library.applications, library.layers.Lambda
    names = ("resnet50", "resnet_v2", "densenet", "efficientnet", "vgg16", "xception")
    layers = [create_lambda(getattr(applications, name).preprocess_input) for name in names]
    function = applications.imagenet_utils.preprocess_input
    layers.append(create_lambda(function, arguments={"mode": "torch"}))
    expected = save_model(library, source := tmp_path / f"m{suffix}", *layers)
    cnnx.export(source, out)
    assert_output_close(out, expected)


def test_bytecode_that_claims_to_be_preprocess_input_is_not_run(tmp_path, out):
    function = define_lambda("lambda x: x + len('preprocess_input')")
    save_model(tf_keras, source := tmp_path / "m.h5", tf_keras.layers.Lambda(function))
    edit_lambda(source, lambda arguments: arguments.update(module="keras.applications.xception"))
    cnnx.export(source, out)
    assert_output_close(out, IMAGES / 127.5 - 1)


def test_lambda_of_tensorflow_function_needs_no_trust_if_allow_listed(tmp_path, out):
    save_model(keras, source := tmp_path / "m.h5", keras.layers.Lambda(tf.abs))
    cnnx.export(source, out)
    assert_output_close(out, np.abs(IMAGES))
    function = {"module": "tensorflow.python.ops.io_ops", "config": "read_file"}
    edit_lambda(source, lambda arguments: arguments["function"].update(function))
    with pytest.raises(cnnx.CnnxError, match="calls the function read_file"):
        cnnx.export(source, out)


@SUFFIXES
@LIBRARIES
def test_preprocess_input_applied_to_a_symbolic_tensor(library, suffix, tmp_path, out):
    applications = library.applications
    functions = applications.mobilenet_v2.preprocess_input, applications.densenet.preprocess_input
    layer = library.layers.Conv2D(2, 3)
    expected = save_model(library, source := tmp_path / f"m{suffix}", *functions, layer)
    cnnx.export(source, out)
    assert_output_close(out, expected)


def test_keras3_h5_distinguishes_ops_from_layers_of_the_same_name(tmp_path, out):
    ops, layers = keras.ops, keras.layers
    inner_input = keras.Input(IMAGE_SHAPE)
    expected = save_model(
        keras,
        source := tmp_path / "m.h5",
        keras.Model(inner_input, inner_input * 2 - 1),
        lambda x: keras.applications.resnet50.preprocess_input(x) / 100,
        lambda x: layers.Add()([x + 1, ops.maximum(x, -1.0)]),
        lambda x: layers.Concatenate()([ops.concatenate([x, x], 3), ops.softmax(x)]),
        lambda x: ops.transpose(x, (0, 2, 1, 3))[:, 1:, ::2],
        lambda x: ops.pad(x, ((0, 0), (1, 0), (0, 1), (0, 0))),
        layers.Softmax(axis=[1, 2]),
        lambda x: ops.reshape(ops.max(x, axis=(1, 2)), (-1, 3, 3)),
    )
    cnnx.export(source, out)
    assert_output_close(out, expected)
