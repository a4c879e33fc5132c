import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import cnnx
from tests.evaluation.datasets import save_color_classifier, save_color_directory
from tests.model_builders import run_cli, run_cli_json


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_dataset_and_model(class_count, unit_count, activation):
    """The model is nearly right, and its classes are sorted as text: 1, 10, 11, 2, ..."""
    rng = np.random.default_rng(0)
    patterns = rng.normal(size=(class_count, 8, 8))
    for index in range(96):
        pixels = 128 + 10 * patterns[index % class_count] + rng.normal(0, 45, (8, 8))
        (
            directory := Path("data", sorted(map(str, range(class_count)))[index % class_count])
        ).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(directory / f"{index}.png")
    dense = keras.layers.Dense(unit_count, activation, use_bias=False)
    layers = [keras.layers.Rescaling(1 / 128, -1), keras.layers.Flatten(), dense]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    dense.set_weights([patterns[-unit_count:].reshape(unit_count, -1).T])
    options = {"image_size": (8, 8), "color_mode": "grayscale", "seed": 0}
    return keras.utils.image_dataset_from_directory("data", **options), model


def test_accuracy_equals_keras_for_sources_files_and_datasets():
    dataset, model = create_dataset_and_model(12, 12, "softmax")
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(5)]
    model.compile(loss="sparse_categorical_crossentropy", metrics=metrics)
    expected = model.evaluate(dataset, verbose=0)[1:]
    assert 0.2 < expected[0] < expected[1] < 1
    model.save("m.keras")
    cnnx.export(model, "m.onnx", data=dataset.repeat())
    batches = list(dataset.as_numpy_iterator())

    class Batches(keras.utils.PyDataset):
        num_batches = len(batches)

        def __getitem__(self, index):
            return batches[index % len(batches)]

    for models, data in (([model, "m.keras"], "data"), ([], dataset), ([], Batches())):
        for result in cnnx.evaluate([*models, "m.onnx"], data).models:
            assert np.float32([result.top1, result.top5]).tolist() == expected
            assert result.agreement == 1
    with pytest.raises(cnnx.CnnxError, match="infinite"):
        cnnx.evaluate("m.onnx", dataset.repeat())


def test_quantize_measures_a_binary_classifier_as_evaluate_does():
    dataset, model = create_dataset_and_model(2, 1, "sigmoid")
    model.compile(loss="binary_crossentropy", metrics=["accuracy"])
    expected = model.evaluate(dataset, verbose=0)[1]
    cnnx.export(model, "m.onnx")
    options = ["--max-drop", 100, "--allow-slower"]
    drop = run_cli_json("quantize", "m.onnx", "-o", "q.onnx", "--labels", "data", *options)[
        "drops"
    ][0]
    evaluation = cnnx.evaluate(["m.onnx", "q.onnx"], "data")
    before, after = (result.top1 for result in evaluation.models)
    assert np.float32(before) == expected and not evaluation.notes
    assert [drop["before"], drop["points"]] == pytest.approx([100 * before, 100 * (before - after)])
    report = cnnx.quantize("m.onnx", "q.onnx", dataset, max_drop=100, allow_slower=True)
    assert report.drop.before == pytest.approx(100 * before)


def test_source_takes_an_unknown_pixel_scale_from_a_file():
    @tf.function(input_signature=[tf.TensorSpec((None, 8, 8, 3))])
    def classify(x):
        return tf.nn.softmax(4 * tf.reduce_mean(x, (1, 2))[:, ::-1])

    models = [classify, save_color_classifier("m.onnx")]
    evaluation = cnnx.evaluate(models, save_color_directory(Path("data")))
    assert evaluation.models[0].errors[0].predictions == ["red (92.0%)"] * 2
    assert "got 0..1, like m.onnx" in evaluation.notes[0]


def test_exit_status_follows_min_accuracy():
    save_color_directory(Path("data"))
    arguments = ["evaluate", save_color_classifier("m.onnx"), "--data", "data", "--min-accuracy"]
    result = run_cli(*arguments, 90)
    assert result.exit_code == 0 and "90.00% (59.6-98.2)" in result.stdout
    result = run_cli(*arguments, 90.1, "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["passed"], document["models"][0]["top1"]) == (1, False, 0.9)
    assert [1, 2, 1] in document["models"][0]["confusion"]
    assert run_cli(*arguments, 101).exit_code == 2
    Path("data/red/truncated.png").write_bytes(b"\x89PNG")
    result = run_cli(*arguments, 50)
    assert result.exit_code == 2 and "truncated.png" in result.stdout
