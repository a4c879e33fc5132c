"""Every model format exports the same function, for any file name and subgraph selection."""

import shutil

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras

import cnnx
from cnnx.metadata_keys import PIXEL_SCALE_KEY
from tests.sources import model_files
from tests.sources.model_files import (
    IMAGES,
    LOGITS,
    SAVERS,
    assert_output_close,
    compute_features,
    compute_logits,
    write_file,
)

MAIN_FORMATS = ["keras3_keras", "keras2_h5", "tf2_saved_model", "checkpoint", "graph", "tflite"]
BUILD_SCRIPT = """
import keras
from tests.sources.model_files import build_keras_model

def build():
    return keras.models.clone_model(build_keras_model())

def build_trained():
    return build_keras_model()
"""


@pytest.mark.parametrize("model_format", SAVERS)
def test_exports_each_format_without_options(model_format, saved, out):
    report = cnnx.export(saved(model_format), out)
    assert [str(spec) for spec in (*report.inputs, *report.outputs)] == [
        "image: float32[batch, 6, 6, 3]",
        "logits: float32[batch, 5]",
    ]
    assert_output_close(out, LOGITS)


@pytest.mark.parametrize(
    "model_format", ["keras3_keras", "keras2_h5", "graph", "text_graph", "tflite"]
)
def test_detects_format_from_content_not_suffix(model_format, saved, tmp_path, out):
    name = "My Modèl.PB" if "keras" in model_format else "My Modèl.KERAS"
    cnnx.export(shutil.copy(saved(model_format), tmp_path / name), out)
    assert_output_close(out, LOGITS)


@pytest.mark.parametrize("model_format", ["keras2_json", "text_graph"])
def test_loads_text_with_bom_and_crlf(model_format, copied, out):
    path = copied(model_format)
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    cnnx.export(path, out)
    assert_output_close(out, LOGITS)


@pytest.mark.parametrize(
    "name", [".", "checkpoint", "model.ckpt", "model.ckpt.index", "model.ckpt.data-00000-of-00001"]
)
def test_loads_moved_checkpoint_from_any_of_its_paths(name, copied, out):
    cnnx.export(copied("checkpoint").parent / name, out)
    assert_output_close(out, LOGITS)


def test_names_output_after_saved_model_directory(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cnnx.export(saved("tf2_saved_model") / "saved_model.pb")
    assert_output_close("model.onnx", LOGITS)


def test_exports_saved_model_written_by_keras(tmp_path, out):
    model_files.build_keras_model().export(tmp_path / "model", verbose=False)
    cnnx.export(tmp_path / "model", out)
    assert_output_close(out, LOGITS)
    assert not [node for node in onnx.load(out).graph.node if "PartitionedCall" in node.name]
    cnnx.export(tmp_path / "model", out, outputs="features")
    assert_output_close(out, compute_features(IMAGES))


def test_loads_file_with_matching_keras_major_version(tmp_path, out):
    """Keras 3 would also load the Keras 2 file, but with a different hard_sigmoid slope."""
    results = []
    for library in (tf_keras, keras):
        model = model_files.build_keras_model(library, "hard_sigmoid")
        model.save(str(tmp_path / "m.h5"))
        cnnx.export(tmp_path / "m.h5", out)
        results.append(np.asarray(model(IMAGES)))
        assert_output_close(out, results[-1])
    assert not np.allclose(*results, atol=1e-3)


def test_rejects_ambiguous_weights_files(copied, out):
    model = copied("keras2_json")
    other = shutil.copy(model.with_name("weights.h5"), model.with_name("epoch 2.hdf5"))
    with pytest.raises(cnnx.CnnxError, match=r"epoch 2.hdf5, weights.h5(.*\n)*.*weights='"):
        cnnx.export(model, out)
    cnnx.export(model, out, weights=other)
    assert_output_close(out, LOGITS)


def test_loads_weights_into_python_model(saved, tmp_path, out):
    source = write_file(tmp_path / "net.py", BUILD_SCRIPT)
    assert "The weights are untrained" in cnnx.export(source, out).notes[0]
    weights = saved("keras3_json").with_name("model.weights.h5")
    assert not cnnx.export(source, out, weights=weights).notes
    assert_output_close(out, LOGITS)


def test_notes_that_assigned_weights_may_be_untrained(tmp_path, out):
    (note,) = cnnx.export(
        f"{write_file(tmp_path / 'net.py', BUILD_SCRIPT)}:build_trained", out
    ).notes
    assert "set by build_trained(): untrained" in note


def test_selects_and_records_signature(tmp_path, out):
    source = model_files.save_tf2_saved_model(tmp_path, ["plus", "minus"])
    with pytest.raises(cnnx.CnnxError, match=r"plus: image \(None, 6(.*\n)*.*signature='minus'"):
        cnnx.export(source, out)
    cnnx.export(source, out, signature="minus")
    assert_output_close(out, -LOGITS)
    assert cnnx.verify(out, source).passed
    assert not cnnx.verify(out, source, signature="plus").passed


@pytest.mark.parametrize("model_format", MAIN_FORMATS)
def test_applies_outputs_shape_nchw_and_opset(model_format, saved, out):
    options = {"outputs": "features:0", "shape": "image:0=N,9,W,3", "nchw": True, "opset": 13}
    report = cnnx.export(saved(model_format), out, **options)
    assert str(report.inputs[0]) == "image: float32[N, 3, 9, W]"
    assert onnx.load(out).opset_import[0].version == 13
    images = np.resize(IMAGES, (3, 9, 4, 3))
    assert_output_close(
        out, compute_features(images).transpose(0, 3, 1, 2), images.transpose(0, 3, 1, 2)
    )


@pytest.mark.parametrize("model_format", MAIN_FORMATS)
def test_verify_reads_input_selection_from_metadata(model_format, saved, out):
    cnnx.export(saved(model_format), out, inputs="features")
    features = np.resize(IMAGES, (2, 6, 6, 4))
    assert_output_close(out, compute_logits(features), features)
    assert cnnx.verify(out, saved(model_format)).passed


def scale_image(image, gain):
    return image * gain


def build_scaling_model(_):
    inputs = [
        keras.Input(model_files.IMAGE_SHAPE, name="image"),
        keras.Input(batch_shape=(1,), name="gain"),
    ]
    return keras.Model(inputs, scale_image(*inputs))


SPECS = (
    tf.TensorSpec((None, *model_files.IMAGE_SHAPE), name="image"),
    tf.TensorSpec((1,), name="gain"),
)


def save_scaling_graph(directory):
    graph = model_files.build_graph_def(
        lambda: scale_image(
            *(model_files.v1.placeholder("float32", s.shape, s.name) for s in SPECS)
        )
    )
    return write_file(directory / "m.pb", graph.SerializeToString())


@pytest.mark.parametrize(
    "make_source",
    [
        build_scaling_model,
        save_scaling_graph,
        lambda _: tf.function(scale_image, SPECS),
        lambda directory: write_file(
            directory / "m.tflite", model_files.to_tflite(scale_image, *SPECS)
        ),
    ],
)
def test_set_replaces_input_with_constant(make_source, tmp_path, out):
    cnnx.export(make_source(tmp_path), out, set="gain:0=[2.5]")
    assert_output_close(out, IMAGES * 2.5)


@pytest.mark.parametrize("opset", [11, 21, 23])
def test_exports_requested_opset(opset, saved, out):
    cnnx.export(saved("graph"), out, opset=opset)
    assert onnx.load(out).opset_import[0].version == opset
    assert_output_close(out, LOGITS)


def test_records_pixel_scale_in_metadata(saved, out):
    cnnx.export(saved("graph"), out, pixel_scale="-1..1")
    metadata = {entry.key: entry.value for entry in onnx.load(out).metadata_props}
    assert metadata[PIXEL_SCALE_KEY] == "-1..1"
