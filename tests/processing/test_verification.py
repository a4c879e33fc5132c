import json

import keras
import numpy as np
import onnx
import pytest
from keras import layers
from PIL import Image

import cnnx
from cnnx.graphs.origins import load_origins
from cnnx.verification import layer_stage
from tests.helpers import run_onnxruntime
from tests.model_builders import save_text_model
from tests.processing.networks import CLASSES, draw_images, save_classifier

STEPS = {"image_input": True, "pixel_scale": "torch", "softmax": True, "top": 2, "classes": CLASSES}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """The paths of a network, and of the same network with every step."""
    directory = tmp_path_factory.mktemp("classifier")
    source = save_classifier(directory / "source.onnx")
    cnnx.optimize(source, directory / "file.onnx", **STEPS, rename={"x": "image"})
    return source, directory / "file.onnx"


@pytest.fixture
def photos(tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for index in range(12):
        colors = Image.fromarray(draw_images(2, 2, count=12)[index])
        colors.resize((20 + index, 40 - index)).save(directory / f"{index:02}.png")
    return directory


def _find_node(model, name):
    return next(node for node in model.graph.node if node.name == name)


def _modify_weight(model, name, modify):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(modify(onnx.numpy_helper.to_array(tensor)), name))


def _disable_antialiasing(model):
    for attribute in _find_node(model, "cnnx.preprocessing/Resize").attribute:
        if attribute.name in ("antialias", "exclude_outside"):
            attribute.i = 0


def _shift_offset(model):
    _modify_weight(model, "cnnx.preprocessing/Add/input1", lambda x: x + np.float32(0.01))


def _scale_kernel(model):
    conv = next(node for node in model.graph.node if node.op_type == "Conv")
    _modify_weight(model, conv.input[1], lambda x: x * np.float32(1.001))


def _reverse_labels(model):
    _modify_weight(model, "cnnx.postprocessing/Gather/input0", np.flip)


def _remove_softmax(model):
    _find_node(model, "cnnx.postprocessing/Softmax").op_type = "LogSoftmax"


@pytest.mark.parametrize(
    ("inject_fault", "stage"),
    [
        (_disable_antialiasing, "preprocessing"),
        (_shift_offset, "preprocessing"),
        (_scale_kernel, "conversion"),
        (_reverse_labels, "postprocessing"),
        (_remove_softmax, "postprocessing"),
    ],
)
def test_fault_is_attributed_to_its_stage(classifier, out, inject_fault, stage):
    source, path = classifier
    inject_fault(model := onnx.load(path))
    onnx.save(model, out)
    assert cnnx.verify(out, source).first_mismatch.stage == stage


def test_other_steps_than_the_source_are_a_mismatch(classifier, out):
    _, path = classifier
    cnnx.optimize(path, out, image_input=True, resize="letterbox")
    assert "its resize is letterbox, and the source's is stretch" in cnnx.verify(out, path).verdict
    images = draw_images(24, 32)
    for actual, expected in zip(*(run_onnxruntime(p, images) for p in (out, path)), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "record", ["[", "[]", '{"top": -1}', '{"image": {"name": 3}}', '{"rename": {"a": 1}}']
)
def test_corrupt_record_is_one_error(classifier, out, record):
    model = onnx.load(classifier[1])
    next(entry for entry in model.metadata_props if entry.key == "cnnx.processing").value = record
    onnx.save(model, out)
    with pytest.raises(cnnx.CnnxError, match=r"cnnx\.processing metadata is invalid"):
        cnnx.verify(out)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_quantized_file_keeps_its_steps(classifier, photos, out, precision):
    source, path = classifier
    cnnx.quantize(path, out, photos, max_drop=50, allow_slower=True, to=precision)
    session, images = cnnx.Session(out), draw_images(30, 21)
    assert (session.inputs, session.outputs) == (
        cnnx.Session(path).inputs,
        cnnx.Session(path).outputs,
    )
    expected = run_onnxruntime(path, images)[0]
    np.testing.assert_allclose(run_onnxruntime(out, images)[0], expected, atol=0.05)
    assert cnnx.verify(out, path, photos).passed
    assert cnnx.verify(out, source).passed


def test_other_commands_need_no_flags(classifier, photos):
    _, path = classifier
    image = np.asarray(Image.open(photos / "03.png"))[None]
    np.testing.assert_allclose(
        cnnx.run(path, photos)["scores"][3], run_onnxruntime(path, image)[0][0], atol=0.02
    )
    assert cnnx.bench(path, seconds=0.01).files[0].shapes == {"image": (1, 12, 16, 3)}
    assert cnnx.inspect(path).counted_at == {"image": (1, 12, 16, 3)}
    with pytest.raises(cnnx.CnnxError, match="scales pixels as torch itself"):
        cnnx.verify(path, pixel_scale="0..1")


def test_export_keeps_recorded_layerwise_verification(tmp_path, out, photos, cli, monkeypatch):
    keras.utils.set_random_seed(0)
    image = keras.Input((12, 16, 3), name="pixels")
    x = layers.Conv2D(8, 3, activation="relu")(layers.ZeroPadding2D()(image))
    x = layers.GlobalAveragePooling2D()(layers.Conv2D(8, 3, activation="relu")(x))
    model = keras.Model(image, layers.Dense(5)(x))
    model.save(source := tmp_path / "model.keras")
    (classes := tmp_path / "classes.json").write_text(json.dumps(CLASSES))
    records = []

    def record_origins(*arguments):
        records.append(load_origins(*arguments))
        return records[-1]

    monkeypatch.setattr(layer_stage, "load_origins", record_origins)
    flags = "--image-input --pixel-scale caffe --softmax --top 2 --rename pixels=image".split()  # noqa: SIM905
    result = cli("export", source, "-o", out, *flags, "--classes", classes, "--data", photos)
    assert result.exit_code == 0, result.output
    report = cnnx.verify(out, source)
    assert report.passed
    assert report.coverage.share == 1
    assert list(map(bool, records)) == [True, True]
    images = draw_images(12, 16)
    logits = model(keras.applications.resnet.preprocess_input(images.astype("float32")))
    outputs = cnnx.Session(out).run({"image": images})
    np.testing.assert_array_equal(outputs["indices"], np.argsort(-logits.numpy())[:, :2])


def test_renamed_state_is_recorded(tmp_path, out):
    state = json.dumps([{"input": "h", "output": "next_h", "initial": 0}])
    signature = "(float[1, 3] x, float[1, 3] h) => (float[1, 3] y, float[1, 3] next_h)"
    body = "next_h = Add(x, h)\ny = Neg(next_h)"
    source = save_text_model(tmp_path / "in.onnx", signature, body, {"cnnx.state": state})
    cnnx.optimize(source, out, top=1, rename={"h": "total", "next_h": "next_total"})
    assert list(cnnx.Session(out).get_initial_state()) == ["total"]
    x = np.float32([[0, 5, 9], [9, 0, 0]])
    assert cnnx.run(out, x)["indices"].ravel().tolist() == [0, 1]
