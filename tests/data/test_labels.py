from pathlib import Path

import pytest

import cnnx
from tests.evaluation.datasets import save_color_classifier, save_color_directory, save_image


@pytest.fixture(autouse=True)
def _create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_color_directory(Path("data"))
    save_color_classifier("m.onnx")


def test_class_directories_are_indexed_in_sorted_order():
    save_image(Path("data/.ipynb_checkpoints/a.png"), "red")
    save_image(Path("data/blue/nested/a.png"), "blue")
    result = cnnx.evaluate("m.onnx", "data").models[0]
    assert result.confusion == {(0, 0): 4, (1, 1): 3, (1, 2): 1, (2, 2): 3}
    assert (result.errors[0].sample, result.errors[0].label) == ("data/green/wrong.png", "green")


def test_class_indices_come_from_the_option_or_from_each_file():
    names = ("red", "green", "blue")
    unnamed = save_color_classifier("unnamed.onnx", (0, 1, 2))
    assert cnnx.evaluate(unnamed, "data", classes=names).models[0].top1 == 0.9
    first = save_color_classifier("first.onnx", (0, 1, 2), names)
    second = save_color_classifier("second.onnx", (1, 2, 0), ("green", "blue", "red"))
    results = cnnx.evaluate([unnamed, first, second], "data").models
    assert [(result.top1, result.agreement) for result in results] == [(0.9, 1)] * 3


def test_names_match_in_any_unicode_normalization():
    Path("data/green").rename("data/gru\u0308n")
    result = cnnx.evaluate("m.onnx", "data", classes=["blue", "gr\u00fcn", "red"]).models[0]
    assert result.top1 == 0.9


def test_similar_names_cause_a_note():
    Path("labels.csv").write_text("red0.png,red\nred1.png,Red\nblue0.png,blue\n")
    assert "'Red' and 'red'" in cnnx.evaluate("m.onnx", "data", "labels.csv").notes[0]


def test_listed_class_needs_no_directory():
    Path("data/blue").rename("blue")
    with pytest.raises(cnnx.CnnxError, match=r"2 class names in data \(green, red\).* 3 classes"):
        cnnx.evaluate("m.onnx", "data")
    result = cnnx.evaluate("m.onnx", "data", classes=["blue", "green", "red"]).models[0]
    assert (result.top1, result.classes[0].recall) == (6 / 7, None)


@pytest.mark.parametrize(
    ("extra_file", "classes", "message"),
    [
        ("pink/a.png", ["blue", "green", "red"], "do not list the class directory 'pink' of data"),
        ("pink/a.png", None, r"4 class names in data \(blue, green, pink, red\)"),
        ("a.png", None, "data/a.png is in no class subdirectory"),
    ],
)
def test_inconsistent_directory_is_rejected(extra_file, classes, message):
    save_image(Path("data", extra_file), "pink")
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.evaluate("m.onnx", "data", classes=classes)


def test_unreadable_image_is_skipped_without_shifting_labels():
    Path("data/blue/blue1.png").write_bytes(b"truncated")
    with pytest.warns(UserWarning, match="blue1.png"):
        evaluation = cnnx.evaluate(["m.onnx", "m.onnx"], "data")
    assert (evaluation.sample_count, evaluation.models[1].top1) == (9, 8 / 9)
    assert len(evaluation.skipped) == 1 and "blue1.png" in evaluation.skipped[0]


TABLES = [
    "file,label\nred/red0.png,red\nblue/blue1.png,blue\ngreen/wrong.png,green\n",
    "red/red0.png,2\nblue/blue1.png,0\ngreen/wrong.png,1",
    "red/red0.png 2\nblue/blue1.png 0\ngreen/wrong.png 1\n",
    "\ufeffTest set\r\n\r\nclass;path\r\n2,0;red\\red0.png\r\n0;blue\\blue1.png\r\n;\r\n"
    "1;green\\wrong.png\r\n",
    ",image,by,Label\n0,./red/red0.png,a,red\n1,blue/blue1.png,,blue\n2,green/wrong.png,b,green\n",
    "file,b,g,r\nred/red0.png,0,0,1\nblue/blue1.png,1,0,0\ngreen/wrong.png,0,1,0\n",
]


@pytest.mark.parametrize("text", TABLES)
def test_table_of_file_names_is_data_or_labels(text):
    Path("data/test.csv").write_text(text, "utf-8", newline="")
    Path("elsewhere.csv").write_text(text, "utf-8", newline="")
    for arguments in (["data/test.csv"], ["data", "elsewhere.csv"]):
        result = cnnx.evaluate("m.onnx", *arguments).models[0]
        assert result.confusion == {(0, 0): 1, (1, 2): 1, (2, 2): 1}
    assert cnnx.run("m.onnx", "data/test.csv")["y"].argmax(1).tolist() == [2, 0, 2]


def test_table_of_missing_images_names_the_first():
    Path("test.csv").write_text(TABLES[0])
    for command in (cnnx.evaluate, cnnx.run):
        with pytest.raises(cnnx.CnnxError, match=r"Line 2 .* red/red0.png, which does not exist"):
            command("m.onnx", "test.csv")


def test_labels_may_name_files_without_directory_and_suffix():
    Path("labels.csv").write_text("id,label\nwrong,green\nblue0,blue\nred2,red\n")
    evaluation = cnnx.evaluate("m.onnx", "data", "labels.csv")
    assert evaluation.models[0].top1 == 2 / 3
    assert "Omitted 7 images" in evaluation.notes[0]


def test_labels_may_be_one_name_per_sample():
    names = ["blue"] * 3 + ["green"] * 3 + ["red"] * 4
    Path("labels.txt").write_text("\n".join(names))
    for labels in (names, "labels.txt"):
        assert cnnx.evaluate("m.onnx", "data", labels).models[0].top1 == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\nred0.png,red\nabsent.png,red\n", "Line 3 .* absent.png, which is not in"),
        ("file,label\nred0.png,red\nred1.png,\n", "Line 3 of labels.csv has no label"),
        ("file,label\nred0.png,1\nred1.png,n/a\n", "Line 3 .* 'n/a', but other labels"),
        ("file,label\nred0.png,red, dark\n", "Line 2 .* 3 cells"),
        ("file,color,shade\nred0.png,red,dark\n", "several columns .*color, shade"),
        ("red0.png\nred1.png\n", "only file names"),
    ],
)
def test_invalid_table_is_rejected(text, message):
    Path("labels.csv").write_text(text)
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.evaluate("m.onnx", "data", "labels.csv")
