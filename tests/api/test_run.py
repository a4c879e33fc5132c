import csv
import json

import numpy as np
import pytest

import cnnx
from tests.helpers import run_onnxruntime
from tests.model_builders import (
    run_cli,
    run_cli_json,
    save_identity_model,
    save_small_cnn,
    save_text_model,
)

SCORES = np.array([[0.1, 0.7, 0.2], [0.5, 0.125, 0.375]], np.float32)


@pytest.fixture
def classifier(tmp_path):
    """The CLI arguments of a run whose outputs equal `SCORES`."""
    np.save(tmp_path / "scores.npy", SCORES)
    (tmp_path / "names.txt").write_text("[red]cat\n=1+1\nowl, barn\n")
    return "run", save_identity_model(tmp_path, "N, 3"), tmp_path / "scores.npy"


@pytest.mark.parametrize("provider", ["cpu", "reference"])
@pytest.mark.parametrize(("batch_dim", "batch"), [("N", None), ("N", 2), (1, None), (3, None)])
def test_batched_outputs_equal_unbatched_outputs(tmp_path, provider, batch_dim, batch):
    data = np.random.default_rng(0).normal(size=(7, 3, 32, 32)).astype("float32")
    (expected,) = run_onnxruntime(save_small_cnn(tmp_path / "free.onnx"), data)
    actual = cnnx.run(
        save_small_cnn(tmp_path / "m.onnx", batch_dim), data, batch=batch, provider=provider
    )
    np.testing.assert_allclose(actual["y"], expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("zero_rows", [0, 100])
@pytest.mark.parametrize("reverse", [0, 1])
def test_does_not_split_non_batch_axis(tmp_path, reverse, zero_rows):
    body = f"y = CumSum <reverse = {reverse}> (x, axis)"
    model = save_text_model(
        tmp_path / "m.onnx", "(float[T, 2] x) => (float[T, 2] y)", body, axis=np.int64(0)
    )
    data = np.random.default_rng(0).uniform(1, 2, (300, 2)).astype("float32")
    data[:zero_rows] = 0
    (expected,) = run_onnxruntime(model, data)
    np.testing.assert_array_equal(cnnx.run(model, data, batch=4)["y"], expected, strict=True)


def test_progress_reports_sample_counts(tmp_path):
    stages = []
    cnnx.run(
        save_identity_model(tmp_path, "N, 2"), np.zeros((5, 2)), batch=2, progress=stages.append
    )
    assert [stage.split()[-1] for stage in stages] == ["2/5", "4/5", "5/5"]


def test_prints_top_class_names_without_markup(tmp_path, classifier):
    result = run_cli(*classifier, "--top", 2, "--classes", tmp_path / "names.txt")
    assert result.stdout.splitlines() == [
        "y: float32[2, 3]",
        "  sample 0: =1+1 (0.700), owl, barn (0.200)",
        "  sample 1: [red]cat (0.500), owl, barn (0.375)",
    ]


def test_single_sigmoid_output_ranks_two_classes(tmp_path):
    model = save_text_model(
        tmp_path / "m.onnx", "(float[N, 1] x) => (float[N, 1] y)", "y = Sigmoid(x)"
    )
    (results,) = cnnx.Stream(model, [[-3.0], [3.0]], classes=["cat", "dog"], top=1)
    assert results.top["y"].names == [["cat"], ["dog"]]


def test_stdout_contains_only_json(classifier):
    actual = run_cli_json(*classifier, "--top", 1)["outputs"]["y"]
    assert (actual["values"], actual["top_classes"]) == (SCORES.tolist(), [[1], [0]])


def test_writes_results_in_each_output_format(tmp_path, classifier):
    for name in ("out.npz", "out.CSV", "out.json"):
        assert run_cli(*classifier, "-o", tmp_path / name).exit_code == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], SCORES, strict=True)
    table = (tmp_path / "out.CSV").read_text().splitlines()
    assert table == ["sample,y_0,y_1,y_2", "0,0.1,0.7,0.2", "1,0.5,0.125,0.375"]
    records = json.loads((tmp_path / "out.json").read_text())
    assert [record["outputs"]["y"] for record in records] == SCORES.tolist()


def test_escapes_spreadsheet_formula_in_class_name(tmp_path, classifier):
    run_cli(*classifier, "--classes", tmp_path / "names.txt", "--top", 2, "-o", tmp_path / "o.csv")
    rows = list(csv.reader((tmp_path / "o.csv").read_text().splitlines()))
    assert rows[1] == ["0", "'=1+1", "0.7", "owl, barn", "0.2"]


def test_nan_is_null_in_json(tmp_path):
    cnnx.run(save_identity_model(tmp_path, "N, 2"), [[np.nan, 1.0]], tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text())[0]["outputs"]["y"] == [None, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "out.xlsx"], "the suffix must be .npz, .csv or .json"),
        (["-o", "scores.npy"], "is an input of this command"),
        (["-o", "missing/out.npz"], "does not exist"),
        (["--classes", "two.txt"], "2 class names, but output 'y' has 3"),
        (["--provider", "tpu"], "Use cpu, cuda, tensorrt or reference"),
        (["--image-size", "big"], "--image-size must be HxW"),
        (["missing.npy"], "Cannot read missing.npy"),
    ],
)
def test_rejects_invalid_arguments(tmp_path, classifier, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.txt").write_text("cat\ndog\n")
    result = run_cli(*classifier, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_failure_in_last_batch_preserves_existing_output(tmp_path):
    output = tmp_path / "out.csv"
    output.write_text("earlier results")
    data = np.array([[1.0]] * 9 + [[0.5]])
    with pytest.raises(cnnx.CnnxError, match="cannot hold"):
        cnnx.run(save_identity_model(tmp_path, "N, 1", "int32"), data, output, batch=2)
    assert output.read_text() == "earlier results"
