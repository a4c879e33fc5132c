"""Keras files as earlier versions, other platforms and training scripts save them."""

import io
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import cnnx
from tests.sources.keras.test_notebook_files import LIBRARIES, SUFFIXES, save_model
from tests.sources.model_files import IMAGE_SHAPE, IMAGES, assert_output_close, write_file
from tests.sources.test_safety import edit_config

SUBCLASS_SCRIPT = """
import keras

class Scorer(keras.Model):
    def __init__(self, unit_count):
        super().__init__()
        self.dense = keras.layers.Dense(unit_count)

    def call(self, x):
        return self.dense(x)

    def get_config(self):
        return {{}}

def build():
    (model := Scorer(2))(keras.ops.ones((1, *{shape})))
    return model
"""


def get_arguments(config, index):
    return config["config"]["layers"][index]["config"]


def run_suggestion(error, out):
    """Run the `cnnx.export` call on the last line of `error`."""
    call = str(error.value).splitlines()[-1].strip()
    eval(f"{call[:-1]}, output=out)", {"cnnx": cnnx, "out": out})


@SUFFIXES
@LIBRARIES
def test_custom_training_arguments_need_no_code(library, suffix, tmp_path, out):
    class Penalty(library.regularizers.L2):
        pass

    class Projection(library.constraints.NonNeg):
        pass

    def initialize_kernel(shape, dtype=None):
        return tf.random.stateless_normal(shape, (1, 2))

    layer = library.layers.Dense(
        2,
        kernel_initializer=initialize_kernel,
        kernel_regularizer=Penalty(),
        bias_constraint=Projection(),
    )
    expected = save_model(library, source := tmp_path / f"m{suffix}", layer)
    cnnx.export(source, out)
    assert_output_close(out, expected)


def test_names_and_arguments_of_early_keras3(tmp_path, out):
    def restore_early_config(config):
        get_arguments(config, 1)["value_range"] = [0, 255]
        config["config"]["layers"][2]["module"] = "keras.src.layers.preprocessing.resizing"
        reshape = get_arguments(config, 3)
        reshape["new_shape"] = reshape.pop("newshape")
        get_arguments(config, 4)["recurrent_initializer"]["class_name"] = "OrthogonalInitializer"

    layers = [keras.layers.RandomRotation(0.0), keras.layers.Resizing(2, 2)]
    layers += [lambda x: keras.ops.reshape(x, (-1, 4, 3)), keras.layers.GRU(2)]
    expected = save_model(keras, source := tmp_path / "m.keras", *layers)
    cnnx.export(edit_config(source, restore_early_config), out)
    assert_output_close(out, expected)


@SUFFIXES
def test_sequential_with_a_backbone_of_early_keras3(suffix, tmp_path, out):
    def wrap_in_lists(config):
        arguments = get_arguments(config, 1)
        arguments |= {key: [arguments[key]] for key in ("input_layers", "output_layers")}

    image = keras.Input(IMAGE_SHAPE)
    backbone = keras.Model(image, keras.layers.Conv2D(2, 3)(image))
    model = keras.Sequential([keras.Input(IMAGE_SHAPE), backbone, keras.layers.Flatten()])
    model.save(source := tmp_path / f"m{suffix}")
    cnnx.export(edit_config(source, wrap_in_lists), out)
    assert_output_close(out, model(IMAGES))


def test_attention_in_keras3_h5(tmp_path, out):
    layers = keras.layers.Reshape((-1, 3)), lambda x: keras.layers.Attention()([x, x])
    expected = save_model(keras, source := tmp_path / "m.h5", *layers)
    cnnx.export(source, out)
    assert_output_close(out, expected)


@SUFFIXES
@LIBRARIES
def test_tensorflow_functions_as_activations(library, suffix, tmp_path, out):
    functions = tf.nn.leaky_relu, tf.nn.swish, tf.nn.softmax, tf.nn.relu, tf.nn.log_softmax
    layers = [library.layers.Dense(3, function) for function in functions]
    expected = save_model(library, source := tmp_path / f"m{suffix}", *layers)
    cnnx.export(source, out)
    assert_output_close(out, expected)


def test_custom_activation_is_not_guessed_from_its_name(tmp_path, out):
    def sin(x):
        return tf.sin(3 * x)

    expected = save_model(tf_keras, source := tmp_path / "m.h5", tf_keras.layers.Activation(sin))
    with pytest.raises(cnnx.CnnxError, match="requires the function sin") as error:
        cnnx.export(source, out)
    assert "trust" not in str(error.value)
    cnnx.export(source, out, custom_objects={"sin": sin})
    assert_output_close(out, expected)


def convert_to_keras_2_13(weights, separator):
    """Return the HDF5 file `weights` in the layout that counts each layer with weights twice."""
    with h5py.File(io.BytesIO(weights)) as old, h5py.File(result := io.BytesIO(), "w") as new:
        new.create_group("vars")
        for name, group in old["layers"].items():
            if name.startswith("dense_"):
                name = f"dense_{2 * int(name.removeprefix('dense_'))}"
            new.copy(group, f"_layer_checkpoint_dependencies{separator}{name}")
    return result.getvalue()


@pytest.mark.parametrize("separator", ["/", "\\"], ids=["posix", "windows"])
@pytest.mark.parametrize("is_unpacked", [False, True])
def test_weights_layout_of_keras_2_13(separator, is_unpacked, tmp_path, out):
    layers = [tf_keras.layers.Dense(3, "tanh") for _ in range(7)]  # dense_10 sorts before dense_2.
    expected = save_model(tf_keras, source := tmp_path / "m.keras", *layers)
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["model.weights.h5"] = convert_to_keras_2_13(members["model.weights.h5"], separator)
    with zipfile.ZipFile(source, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        archive.extractall(tmp_path / "unpacked")
    cnnx.export(tmp_path / "unpacked" if is_unpacked else source, out)
    assert_output_close(out, expected)


@SUFFIXES
@LIBRARIES
@pytest.mark.parametrize("is_lambda", [False, True])
def test_suggested_command_omits_a_loss_layer(library, suffix, is_lambda, tmp_path, out):
    class MarginLoss(library.layers.Layer):
        def build(self, input_shape):
            self.margin = self.add_weight(name="margin", shape=(1,))

        def call(self, labels, scores):
            return scores - labels * self.margin

    image, labels = library.Input(IMAGE_SHAPE), library.Input((*IMAGE_SHAPE[:2], 3))
    scores = library.layers.Dense(3, name="scores")(library.layers.Dense(3, "tanh")(image))
    if is_lambda:
        loss = library.layers.Lambda(lambda pair: pair[0] - pair[1])([labels, scores])
    else:
        loss = MarginLoss()(labels, scores)
    library.Model([image, labels], loss).save(source := str(tmp_path / f"m{suffix}"))
    with pytest.raises(cnnx.CnnxError, match=r"outputs=\('scores',\)") as error:
        cnnx.export(source, out)
    run_suggestion(error, out)
    assert_output_close(out, library.Model(image, scores)(IMAGES))


def test_selected_or_consumed_custom_layer_is_never_replaced(tmp_path, out):
    class Custom(keras.layers.Identity):
        pass

    layers = keras.layers.Dense(2), Custom(name="inner"), keras.layers.ReLU(name="relu")
    save_model(keras, source := tmp_path / "m.keras", *layers, Custom(name="head"))
    for outputs in ("head", "relu", None):
        with pytest.raises(cnnx.CnnxError, match="'inner' requires the class Custom") as error:
            cnnx.export(source, out, outputs=outputs)
        assert "cnnx.export" not in str(error.value)
    save_model(keras, source, keras.layers.Dense(2), Custom(name="head"))
    with pytest.raises(cnnx.CnnxError, match="'head' requires the class Custom"):
        cnnx.export(source, out, outputs="head")


@SUFFIXES
def test_suggested_command_loads_a_subclassed_model(suffix, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = SUBCLASS_SCRIPT.format(shape=IMAGE_SHAPE)
    write_file(tmp_path / "FILE.py", script)
    exec(script, namespace := {"__name__": "notebook"})
    (model := namespace["build"]()).save(f"m{suffix}")
    with pytest.raises(cnnx.CnnxError, match="requires the class Scorer") as error:
        cnnx.export(f"m{suffix}", out)
    run_suggestion(error, out)
    assert_output_close(out, model(IMAGES))


def test_loader_bug_is_not_reported_as_corruption(saved, out, monkeypatch):
    monkeypatch.setattr("cnnx.sources.keras.loader.resolve_lambdas", None)
    with pytest.raises(
        cnnx.CnnxError, match=r"(?s)TypeError in cnnx/sources/keras/loader\.py, line.*bug in cnnx"
    ):
        cnnx.export(saved("keras3_keras"), out)


def test_nan_weights_are_named_as_the_cause(out):
    layer = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(np.nan))
    with pytest.raises(cnnx.CnnxError, match=r"6 of the 6 values of a weight .* are NaN"):
        cnnx.export(keras.Sequential([keras.Input((3,)), layer]), out)
