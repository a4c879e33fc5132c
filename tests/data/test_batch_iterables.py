import itertools
import pickle
import tempfile
import tracemalloc

import numpy as np
import pytest

import cnnx
from cnnx.data import Samples, batch_iterables
from tests.evaluation.datasets import save_color_classifier, save_color_directory, save_score_model
from tests.model_builders import save_identity_model, save_text_model

X = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")
Y = np.arange(50) % 4
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 50, 8)]


def reuse_buffer():
    buffer = np.empty((5, 4), "float32")
    for start in range(0, 50, 5):
        buffer[:] = X[start : start + 5]
        yield [buffer, Y[start : start + 5]]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_iterables, "_CHUNK_BYTES", 2000)
    return save_score_model(tmp_path / "m.onnx", 4)


@pytest.mark.parametrize(
    "create_batches",
    [
        lambda: BATCHES,
        lambda: iter(BATCHES),
        reuse_buffer,
        lambda: (({"x": x}, {"y": np.eye(4)[y]}) for x, y in BATCHES),
        lambda: ((x.tolist(), np.array(list("abcd"))[y]) for x, y in BATCHES),
    ],
)
def test_labeled_batches_equal_the_arrays(create_batches, model):
    result = cnnx.evaluate(model, create_batches(), classes=list("abcd")).models[0]
    expected = cnnx.evaluate(model, X, Y, classes=list("abcd")).models[0]
    assert result == expected and result.top1 == np.mean(X.argmax(1) == Y)
    np.testing.assert_array_equal(cnnx.run(model, create_batches())["y"], X)


def test_unlabeled_batches_take_separate_labels(model):
    result = cnnx.evaluate(model, (x for x, _ in BATCHES), Y).models[0]
    assert result.top1 == np.mean(X.argmax(1) == Y)


def test_batches_may_have_several_inputs_and_different_lengths(tmp_path):
    signature = "(float[N, T] a, float[N, T] b) => (float[N, T] y)"
    model = save_text_model(tmp_path / "m.onnx", signature, "y = Sub(a, b)")
    outputs = cnnx.run(model, (((X[:2, :n], X[2:4, :n]),) for n in (3, 4)))
    np.testing.assert_array_equal(outputs["y/0"], X[0, :3] - X[2, :3])
    np.testing.assert_array_equal(outputs["y/3"], X[1] - X[3])


def test_batches_may_hold_strings(tmp_path):
    batches = (np.array(batch, object) for batch in ([b"a", "é".encode()], [b"longer"]))
    outputs = cnnx.run(save_identity_model(tmp_path, "N", "string"), batches)
    assert outputs["y"].tolist() == ["a", "é", "longer"]


def test_iterator_of_paths_is_a_list_of_files(tmp_path):
    paths = save_color_directory(tmp_path / "data").glob("red/*.png")
    outputs = cnnx.run(save_color_classifier(tmp_path / "m.onnx"), paths)
    assert outputs["y"].argmax(1).tolist() == [2, 2, 2]


def test_examples_are_read_from_the_start_of_an_infinite_iterable(model):
    assert cnnx.bench(model, data=itertools.cycle(BATCHES), seconds=0.001).files[0].runs


def test_temporary_file_outlives_a_pickled_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    samples = Samples.from_data(iter(BATCHES))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(samples)).labels[0][:], Y)
    np.testing.assert_array_equal(samples.arrays[0][:], X)
    del samples
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [cnnx.evaluate, lambda *a: sum(1 for _ in cnnx.Stream(*a))])
def test_memory_does_not_grow_with_the_samples(command, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_iterables, "_CHUNK_BYTES", 1 << 20)
    model, peaks = save_score_model(tmp_path / "m.onnx", 2048), []
    for count in (12, 12, 60):
        tracemalloc.start()
        command(model, ((np.ones((32, 2048), "float32"), np.zeros(32)) for _ in range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + (4 << 20)  # The additional samples have 12 MiB.


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (iter(()), "no batches"),
        (zip(X, Y, strict=True), "call batch"),
        (iter([(X, Y, Y)]), "sample weights"),
        (iter([(X, Y), X]), "Batch 2 has other arrays"),
        (iter([object()]), "Batch 1 holds"),
        ((1 / 0 for _ in X), "raised ZeroDivisionError"),
    ],
)
def test_invalid_batches_are_rejected(batches, message, model):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.evaluate(model, batches)
