"""Loading a model runs no code from the file and accesses no other file."""

import json
import zipfile

import h5py
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras
from google.protobuf.json_format import MessageToDict
from tensorflow.python.framework import op_def_registry
from tf_keras.src.utils.generic_utils import func_dump

import cnnx
from cnnx.sources.allowed_ops import ALLOWED_OPS
from cnnx.translate.registry import HANDLERS
from tests.sources import model_files
from tests.sources.model_files import IMAGES, assert_output_close, v1, write_file

CUSTOM_LAYER_SCRIPT = """
import {library}

class Doubler({library}.layers.Layer):
    def call(self, x):
        return 2 * x
"""


def wrap_layer(library, layer):
    return library.Sequential([library.Input(model_files.IMAGE_SHAPE), layer])


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_lambda_bytecode_runs_only_with_trust(library, suffix, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Globals are not saved with the bytecode.
    layer = library.layers.Lambda(
        lambda x: (__import__("pathlib").Path("ran").touch(), -x)[1],
        model_files.IMAGE_SHAPE,
        name="unsafe",
    )
    wrap_layer(library, layer).save(f"m{suffix}")
    (marker := tmp_path / "ran").unlink(missing_ok=True)
    with pytest.raises(
        cnnx.CnnxError, match=r"'unsafe' contains Python bytecode(.*\n)*.*trust=True"
    ):
        cnnx.export(f"m{suffix}", out)
    assert not marker.exists()
    cnnx.export(f"m{suffix}", out, trust=True)
    assert marker.exists()
    assert_output_close(out, -IMAGES)
    with pytest.raises(cnnx.CnnxError, match="trust=True"):
        cnnx.verify(out, f"m{suffix}")


@pytest.mark.parametrize("model_format", ["keras2_keras", "keras3_keras"])
def test_referenced_module_is_not_imported(model_format, saved, tmp_path, out, monkeypatch):
    write_file(tmp_path / "external.py", "open(__file__ + '.ran', 'w').close()\nrelu = abs")
    monkeypatch.syspath_prepend(tmp_path)
    with (
        zipfile.ZipFile(saved(model_format)) as old,
        zipfile.ZipFile(tmp_path / "m.keras", "w") as new,
    ):
        config = json.loads(old.read("config.json"))
        function = {"module": "external", "class_name": "function", "config": "relu"}
        config["config"]["layers"][2]["config"]["activation"] = function
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(cnnx.CnnxError, match="'features' calls the function relu from external"):
        cnnx.export(tmp_path / "m.keras", out)
    assert not (tmp_path / "external.py.ran").exists()


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_loads_custom_layers_from_custom_objects_file(library, suffix, tmp_path, out):
    custom_file = write_file(
        tmp_path / "custom.py", CUSTOM_LAYER_SCRIPT.format(library=library.__name__)
    )

    class Doubler(library.layers.Layer):
        pass

    Doubler.call = lambda self, x: 2 * x
    wrap_layer(library, Doubler(name="twice")).save(str(source := tmp_path / f"m{suffix}"))
    with pytest.raises(
        cnnx.CnnxError, match=r"(?s)'twice' requires the class Doubler.*custom_objects="
    ):
        cnnx.export(source, out)
    cnnx.export(source, out, custom_objects=custom_file)
    assert_output_close(out, 2 * IMAGES)


def test_named_lambda_function_requires_custom_objects(copied, tmp_path, out):
    with h5py.File(source := copied("keras2_h5"), "a") as file:
        config = json.loads(file.attrs["model_config"])
        arguments = {"function": "rectify", "function_type": "function", "output_shape_type": "raw"}
        layer = {"name": "features", "module": "os", "output_shape": None, **arguments}
        config["config"]["layers"][2] |= {"class_name": "Lambda", "config": layer}
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(cnnx.CnnxError, match="'features' calls the function rectify"):
        cnnx.export(source, out)
    custom_file = write_file(tmp_path / "custom.py", "def rectify(x):\n    return (x + abs(x)) / 2")
    cnnx.export(source, out, custom_objects=custom_file)
    assert_output_close(out, model_files.LOGITS)


def test_rejects_hdf5_external_link(copied, tmp_path, out):
    with h5py.File(source := copied("keras2_h5"), "a") as file:
        file["external"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
    with pytest.raises(cnnx.CnnxError, match="'external' points to another file"):
        cnnx.export(source, out)


def add_write_op(path):
    return tf.io.write_file(str(path), "ran", name="unsafe")


def add_nested_write_op(path):
    return tf.function(lambda: (add_write_op(path), tf.constant(0))[1], autograph=False)()


def add_print_op(path):
    return tf.raw_ops.PrintV2(input="ran", output_stream=f"file://{path}", name="unsafe")


def add_python_op(path):
    return v1.py_func(path.touch, [], [], name="unsafe")


@pytest.mark.parametrize("add_op", [add_write_op, add_nested_write_op, add_print_op, add_python_op])
def test_rejects_graph_ops_with_side_effects(add_op, tmp_path, out):
    def build_graph():
        image = model_files.create_image_input()
        with tf.control_dependencies([add_op(tmp_path / "ran")]):
            tf.negative(image, "y")

    source = write_file(
        tmp_path / "m.pb", model_files.build_graph_def(build_graph).SerializeToString()
    )
    with pytest.raises(cnnx.CnnxError, match=r"unsafe(.*\n)*.*(--trust|trust=True)"):
        cnnx.export(source, out, outputs="y")
    assert not (tmp_path / "ran").exists()


def test_rejects_restore_op_that_writes_file(copied, tmp_path, out):
    meta = v1.MetaGraphDef.FromString((source := copied("checkpoint")).read_bytes())
    meta.graph_def.node.extend(
        model_files.build_graph_def(lambda: add_write_op(tmp_path / "ran")).node
    )
    restore = next(n for n in meta.graph_def.node if n.name == meta.saver_def.restore_op_name)
    restore.input.append("^unsafe")
    with pytest.raises(cnnx.CnnxError, match=r"'unsafe' \(WriteFile\)"):
        cnnx.export(write_file(source, meta.SerializeToString()), out)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("location", ["../secret", "{directory}/secret", "link"])
@pytest.mark.parametrize("command", ["verify", "inspect", "bench", "run"])
def test_rejects_external_data_outside_model_directory(command, location, tmp_path, cli):
    (directory := tmp_path / "model").mkdir()
    (directory / "link").symlink_to(write_file(tmp_path / "secret", bytes(16)))
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> g (float[4] x) => (float[4] y) { y = Add(x, w) }'
    )
    weights = model.graph.initializer.add(name="w", data_type=1, dims=[4], data_location="EXTERNAL")
    weights.external_data.add(key="location", value=location.format(directory=tmp_path))
    np.save(tmp_path / "x.npy", np.zeros(4, "float32"))
    data = [tmp_path / "x.npy"] if command == "run" else []
    result = cli(command, write_file(directory / "m.onnx", model.SerializeToString()), *data)
    assert result.exit_code == 2


def create_marker_bytecode(marker_path):
    return func_dump(eval(f"lambda x, *_: (open({str(marker_path)!r}, 'w').close(), x)[1]"))


def create_lambda_model_config(marker_path):
    arguments = {"name": "marker", "batch_input_shape": [None, 1], "output_shape": None}
    arguments |= {"function": create_marker_bytecode(marker_path), "function_type": "lambda"}
    layer = {"class_name": "Lambda", "config": arguments | {"output_shape_type": "raw"}}
    config = {"name": "inner", "layers": [layer]}
    return {"class_name": "Sequential", "__passive_serialization__": True, "config": config}


def edit_config(path, edit):
    """Call `edit` on the configuration of a Keras file, and save the result."""
    if path.suffix == ".json":
        edit(config := json.loads(path.read_text()))
        path.write_text(json.dumps(config))
    elif path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            edit(config := json.loads(file.attrs["model_config"]))
            file.attrs["model_config"] = json.dumps(config)
    else:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        edit(config := json.loads(members["config.json"]))
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (members | {"config.json": json.dumps(config)}).items():
                archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    "model_format",
    [model_format for model_format in model_files.SAVERS if model_format.startswith("keras")],
)
def test_compile_config_is_not_deserialized(model_format, copied, tmp_path, out):
    def add_compile_configs(config):
        for entry in (config, config["config"]["layers"][1]):
            entry["compile_config"] = create_lambda_model_config(tmp_path / "marker")

    cnnx.export(edit_config(copied(model_format), add_compile_configs), out)
    assert not (tmp_path / "marker").exists()
    assert_output_close(out, model_files.LOGITS)


def create_debug_node(marker_path, name="debug", inputs=("rank",)):
    node = v1.NodeDef(name=name, op="DebugIdentity", input=inputs)
    node.attr["T"].type = tf.int32.as_datatype_enum
    node.attr["tensor_name"].s = b"x:0"
    node.attr["debug_urls"].list.s.append(f"file://{marker_path}".encode())
    return node


def create_unsafe_layers(marker_path):
    """Return (class name, arguments, expected message) by test case name."""
    cell = {"class_name": "GRUCell", "config": {"units": 2}}
    residual = {"residual_fn": create_marker_bytecode(marker_path), "residual_fn_type": "lambda"}
    debug_node = MessageToDict(create_debug_node(marker_path))
    return {
        "op_layer": ("TensorFlowOpLayer", {"node_def": debug_node}, "op DebugIdentity"),
        "raw_op": ("TFOpLambda", {"function": "raw_ops.DebugIdentity"}, "DebugIdentity"),
        "mapped_file": ("TFOpLambda", {"function": "raw_ops.ImmutableConst"}, "ImmutableConst"),
        "named_variable": ("TFOpLambda", {"function": "raw_ops.VarHandleOp"}, "VarHandleOp"),
        "cell_wrapper": ("ResidualWrapper", {"cell": cell, **residual}, "ResidualWrapper"),
        "feature_columns": ("DenseFeatures", {"feature_columns": []}, "DenseFeatures"),
        "saved_model": ("ReloadedLayer", {"filepath": str(marker_path)}, "ReloadedLayer"),
        "vocabulary": ("IntegerLookup", {"vocabulary": str(marker_path)}, "vocabulary"),
    }


@pytest.mark.parametrize("name", create_unsafe_layers("marker"))
def test_layer_outside_allow_list_is_rejected(name, copied, tmp_path, out):
    class_name, arguments, message = create_unsafe_layers(tmp_path / "marker")[name]
    layer = {"class_name": class_name, "config": {"name": "features", **arguments}}
    source = edit_config(copied("keras2_h5"), lambda c: c["config"]["layers"][2].update(layer))
    with pytest.raises(cnnx.CnnxError, match=f"(?s)not loaded: 'features' .*{message}.*trust=True"):
        cnnx.export(source, out)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("class_name", ["__tuple__", "TensorShape", "Dense"])
def test_allowed_class_name_does_not_import_module(class_name, copied, tmp_path, out, monkeypatch):
    write_file(tmp_path / "foreign_module.py", "open(__file__ + '.marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    entry = {"class_name": class_name, "module": "foreign_module", "config": {}}
    source = edit_config(copied("keras2_keras"), lambda c: c["config"]["layers"][2].update(entry))
    with pytest.raises(cnnx.CnnxError, match=f"requires the class {class_name}"):
        cnnx.export(source, out)
    assert not (tmp_path / "foreign_module.py.marker").exists()


def test_custom_lambda_subclass_does_not_load_bytecode(tmp_path, out):
    class Negation(tf_keras.layers.Lambda):
        pass

    wrap_layer(tf_keras, Negation(lambda x: -x)).save(source := tmp_path / "m.h5")
    with pytest.raises(cnnx.CnnxError, match="contains Python bytecode"):
        cnnx.export(source, out, custom_objects={"Negation": Negation})


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_tensorflow_functions_load_without_trust(suffix, tmp_path, out):
    image = tf_keras.Input(model_files.IMAGE_SHAPE)
    result = tf.nn.relu(tf.concat([tf.sin(image), image[:, :, :, :1] * 2], -1))
    (model := tf_keras.Model(image, result)).save(source := str(tmp_path / f"m{suffix}"))
    cnnx.export(source, out)
    assert_output_close(out, model(IMAGES))


def test_archive_assets_are_loaded(tmp_path, out):
    (lookup := keras.layers.IntegerLookup()).adapt([7, 7, 7, 3, 3, 9])
    keras.Sequential([keras.Input((4,), dtype="int64"), lookup]).save(tmp_path / "m.keras")
    cnnx.export(tmp_path / "m.keras", out)
    assert_output_close(out, [[1, 2, 3, 0]], np.int64([[7, 3, 9, 4]]))


@pytest.mark.parametrize("inputs", [None, "reshaped"])
def test_shape_inference_does_not_run_unsafe_op(inputs, tmp_path, out):
    def build_graph():
        tf.constant([-1, 108], name="shape")
        tf.negative(tf.reshape(model_files.create_image_input(), [-1, 108], "reshaped"), "y")

    graph = model_files.build_graph_def(build_graph)
    graph.node.append(create_debug_node(tmp_path / "marker", inputs=["shape"]))
    next(node for node in graph.node if node.name == "reshaped").input[1] = "debug"
    source = write_file(tmp_path / "m.pb", graph.SerializeToString())
    if inputs is None:
        with pytest.raises(cnnx.CnnxError, match="DebugIdentity"):
            cnnx.export(
                source, out, outputs="y", inputs="image", shape=(None, *model_files.IMAGE_SHAPE)
            )
    else:
        cnnx.export(source, out, outputs="y", inputs=inputs, shape=(None, 108))
        assert_output_close(out, -IMAGES.reshape(2, -1), IMAGES.reshape(2, -1))
    assert not (tmp_path / "marker").exists()


def test_function_node_without_control_output_is_rejected(tmp_path, out):
    function = tf.function(lambda x: (add_write_op(tmp_path / "marker"), -x)[1], autograph=False)
    graph = model_files.build_graph_def(
        lambda: tf.identity(function(model_files.create_image_input()), "y")
    )
    for definition in graph.library.function:
        definition.control_ret.clear()
        del definition.signature.control_output[:]
        for node in definition.node_def:
            node.input[:] = [name for name in node.input if not name.startswith("^")]
    with pytest.raises(cnnx.CnnxError, match=r"unsafe' \(WriteFile\)"):
        cnnx.export(write_file(tmp_path / "m.pb", graph.SerializeToString()), out, outputs="y")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("op_type", ["Abort", "DecodeProtoV2", "DebugNanCount", "XlaCallModule"])
def test_stateless_ops_with_side_effects_are_not_allowed(op_type):
    assert op_def_registry.get(op_type) is not None
    assert op_type not in ALLOWED_OPS


def test_allow_list_has_every_translated_op():
    assert HANDLERS.keys() - ALLOWED_OPS == {"PyFuncStateless"}
    assert all(map(op_def_registry.get, ALLOWED_OPS))
