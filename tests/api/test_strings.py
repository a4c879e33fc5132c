"""Export, verify and run models with string inputs, string outputs and lookup tables."""

import csv
import json
import shutil

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import cnnx
from tests.helpers import run_onnxruntime

VOCABULARY = ["007", "grün", "青", "a, b", *(f"word{index}" for index in range(500))]
WORDS = np.array([["007"], ["青"], ["a, b"], ["7"]], object)
ROUND_TRIP = [["007"], ["青"], ["a, b"], ["[UNK]"]]


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    """Return a model that replaces unknown words, and the path of its export."""
    lookups = [layers.StringLookup(vocabulary=VOCABULARY, invert=flag) for flag in (False, True)]
    word = keras.Input((1,), dtype="string", name="word")
    model = keras.Model(word, {"label": lookups[1](lookups[0](word))})
    cnnx.export(model, path := tmp_path_factory.mktemp("strings") / "m.onnx")
    return model, path


def test_file_maps_strings_to_strings(round_trip):
    model, path = round_trip
    assert run_onnxruntime(path, WORDS)[0].tolist() == ROUND_TRIP
    assert cnnx.verify(path).passed
    report = cnnx.verify(path, model)
    assert report.passed
    assert "table keys" in report.basis
    assert cnnx.verify(path, model, WORDS.tolist()).passed


@pytest.mark.parametrize("part", ["key", "value", "default", "label"])
def test_verify_detects_one_wrong_table_entry(part, round_trip, out):
    model, path = round_trip
    proto = onnx.load(path)
    (table,) = (node for node in proto.graph.node if node.op_type == "LabelEncoder")
    attributes = {attribute.name: attribute for attribute in table.attribute}
    if part == "key":
        attributes["keys_strings"].strings[300] = b"other"
    elif part == "value":
        attributes["values_int64s"].ints[300] += 1
    elif part == "default":
        attributes["default_int64"].i = 1
    else:
        max(proto.graph.initializer, key=lambda t: len(t.string_data)).string_data[300] = b"other"
    onnx.save(proto, out)
    assert not cnnx.verify(out, model).passed
    assert not cnnx.verify(out, model, WORDS[:1]).passed


@pytest.mark.parametrize("vocabulary", [["a", "b", "c"], [1000, -5000, 77]])
def test_generated_inputs_use_keys_of_table_without_default(vocabulary, out):
    is_text = isinstance(vocabulary[0], str)
    lookup = (layers.StringLookup if is_text else layers.IntegerLookup)(
        vocabulary=vocabulary, num_oov_indices=0
    )
    x = keras.Input((5,), dtype="string" if is_text else "int64")
    model = keras.Sequential([x, lookup, layers.Embedding(3, 2)])
    cnnx.export(model, out)
    keys = np.array([[*vocabulary, *vocabulary[:2]]], object if is_text else "int64")
    np.testing.assert_array_equal(run_onnxruntime(out, keys)[0], model(tf.constant(keys)))


def test_writes_report_and_reproducer_for_wrong_strings(round_trip, tmp_path, out):
    proto = onnx.load(round_trip[1])
    labels = max(proto.graph.initializer, key=lambda tensor: len(tensor.string_data))
    labels.string_data.reverse()
    onnx.save(proto, out)
    report = cnnx.verify(out, round_trip[0], report=tmp_path / "r.html", repro=tmp_path / "r.onnx")
    assert not report.passed
    assert set(report.attachments) == {"report", "repro"}


def test_exports_table_at_older_opset(round_trip, out):
    cnnx.export(round_trip[0], out, opset=13)
    assert run_onnxruntime(out, WORDS)[0].tolist() == ROUND_TRIP


def test_label_of_best_score_is_verified(out):
    labels = tf.constant(["cat", "Hund", "猫"])
    function = tf.function(lambda x: tf.gather(labels, tf.argmax(x, 1)), [tf.TensorSpec((None, 3))])
    cnnx.export(function, out)
    assert run_onnxruntime(out, np.eye(3, dtype="float32"))[0].tolist() == ["cat", "Hund", "猫"]


def save_table_model(kind, directory):
    """Save a model that maps `WORDS` to 1, 3, 4 and 0, and return its path."""
    (file := directory / "words.txt").write_text("\n".join(VOCABULARY), "utf-8")
    path, spec = directory / "model", tf.TensorSpec((None, 1), tf.string)
    if kind in ("keras", "keras_export", "keras2"):
        library = tf_keras if kind == "keras2" else keras
        lookup = library.layers.StringLookup(
            vocabulary=VOCABULARY if kind == "keras2" else str(file)
        )
        model = library.Sequential([library.Input((1,), dtype="string"), lookup])
        path = path.with_suffix(".keras") if kind == "keras" else path
        model.export(path, verbose=False) if kind == "keras_export" else model.save(path)
    elif kind == "frozen_graph":
        with tf.Graph().as_default() as graph:
            entries = tf.lookup.KeyValueTensorInitializer(VOCABULARY, range(1, len(VOCABULARY) + 1))
            words = tf.compat.v1.placeholder(tf.string, spec.shape)
            tf.identity(tf.lookup.StaticHashTable(entries, 0).lookup(words), "ids")
            tf.compat.v1.tables_initializer()
        (path := path.with_suffix(".pb")).write_bytes(graph.as_graph_def().SerializeToString())
    else:
        module = tf.Module()
        (directory / "unused.txt").write_text("7")
        module.tables = [
            tf.lookup.StaticHashTable(
                tf.lookup.TextFileInitializer(
                    str(x), tf.string, -2, tf.int64, -1, value_index_offset=1
                ),
                0,
            )
            for x in (file, directory / "unused.txt")
        ]
        function = tf.function(lambda words: module.tables[0].lookup(words))
        tf.saved_model.save(module, path, function.get_concrete_function(spec))
    file.unlink()
    return path


@pytest.mark.parametrize("kind", ["keras", "keras_export", "keras2", "frozen_graph", "asset"])
def test_loads_table_of_saved_model(kind, tmp_path, out):
    cnnx.export(save_table_model(kind, tmp_path), out)
    assert run_onnxruntime(out, WORDS)[0].tolist() == [[1], [3], [4], [0]]


def test_reads_no_vocabulary_outside_model_directory(tmp_path, out):
    path = save_table_model("asset", tmp_path)
    shutil.move(asset := path / "assets" / "words.txt", tmp_path / "outside.txt")
    asset.symlink_to(tmp_path / "outside.txt")
    with pytest.raises(cnnx.CnnxError, match="not in the model's directory"):
        cnnx.export(path, out)


def test_rejects_bytes_that_are_not_text(out):
    function = tf.function(
        lambda x: tf.gather([b"\xff", b"a"], x), [tf.TensorSpec([None], "int32")]
    )
    with pytest.raises(cnnx.UnsupportedOpsError, match="not UTF-8 text"):
        cnnx.export(function, out)


@pytest.mark.parametrize("provider", ["cpu", "reference"])
def test_run_accepts_each_form_of_strings(provider, round_trip, tmp_path):
    np.save(tmp_path / "a.npy", WORDS.astype(str))
    files = {
        "a.csv": '007\n青\n"a, b"\n7\n',
        "named.csv": 'id,word\n1,007\n2,青\n3,"a, b"\n4,7\n',
        "a.txt": "007\n青\na, b\n7\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    words = WORDS.ravel().tolist()
    forms = [WORDS, WORDS.tolist(), words, {"word": words}, [[word.encode()] for word in words]]
    for data in (*forms, *(tmp_path / name for name in ("a.npy", *files))):
        assert cnnx.run(round_trip[1], data, provider=provider)["label"].tolist() == ROUND_TRIP


def test_run_keeps_digits_as_text_in_every_output(round_trip, cli, tmp_path):
    (data := tmp_path / "in.csv").write_text("007\n7\n")
    printed = cli("run", round_trip[1], data).stdout
    assert "label: string[2, 1]" in printed
    assert "'007'" in printed
    for suffix in ("csv", "json", "npz"):
        assert cli("run", round_trip[1], data, "-o", tmp_path / f"out.{suffix}").exit_code == 0
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["sample", "label_0"], ["0", "007"], ["1", "[UNK]"]]
    assert json.loads((tmp_path / "out.json").read_text())[0]["outputs"] == {"label": ["007"]}
    assert np.load(tmp_path / "out.npz")["label"].tolist() == [["007"], ["[UNK]"]]


def test_run_reads_mixed_columns_by_name(tmp_path, out):
    specs = [tf.TensorSpec([None], tf.string, "city"), tf.TensorSpec([None], name="age")]
    cnnx.export(tf.function(lambda city, age: tf.where(city == "Oslo", age, -age), specs), out)
    (data := tmp_path / "in.csv").write_text("age,label,city\n1.5,x,Oslo\n2,y,Rome\n")
    (results,) = cnnx.Stream(out, data)
    assert (results.samples, results.outputs["output"].tolist()) == ([0, 1], [1.5, -2])
    data.write_text("age,city\nold,Oslo\n")
    with pytest.raises(cnnx.CnnxError, match=r"Column 'age' of .* is not float32"):
        cnnx.run(out, data)


@pytest.mark.parametrize("data", [[[7]], [[b"\xff"]], np.array([[None]])])
def test_run_rejects_values_that_are_not_text(data, round_trip):
    with pytest.raises(cnnx.CnnxError, match="string"):
        cnnx.run(round_trip[1], data)


def test_inspect_bench_and_optimize_accept_strings(round_trip, cli, out):
    path = round_trip[1]
    assert json.loads(cli("inspect", path, "--json").stdout)["inputs"][0]["dtype"] == "string"
    assert "word" in cli("inspect", path).stdout
    assert cli("bench", path, "--seconds", "0.01").exit_code == 0
    assert cnnx.optimize(path, out).passed
    assert run_onnxruntime(out, WORDS)[0].tolist() == ROUND_TRIP
