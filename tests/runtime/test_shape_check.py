"""Inputs that would crash onnxruntime are rejected, or skipped if they are images."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import cnnx
from tests.helpers import ROOT
from tests.model_builders import run_cli, save_text_model

KERNEL = np.random.default_rng(0).normal(size=(16, 3, 3, 3)).astype("float32")
POOL = "MaxPool <kernel_shape = [3, 3], strides = [2, 2]>"
IMAGE_SIGNATURE = "(float[N, 3, H, W] x) => (float[N, 16, 1, 1] y)"
CONV = "Conv <pads = [1, 1, 1, 1]>"
# Each entry has the signature, the nodes, a valid shape and a shape that is too small.
MODELS = {
    "pool": (
        IMAGE_SIGNATURE,
        f"a = {CONV} (x, kernel) b = {POOL} (a) c = {POOL} (b) y = GlobalAveragePool(c)",
        (1, 3, 7, 7),
        (1, 3, 64, 4),
    ),
    "pool_after_computed_size": (
        IMAGE_SIGNATURE,
        f"""shape = Shape(x) sizes = Div(shape, divisors) r = Resize(x, , , sizes)
        a = {CONV} (r, kernel) b = {POOL} (a) y = GlobalAveragePool(b)""",
        (1, 3, 12, 12),
        (1, 3, 7, 7),
    ),
    "pool_in_branch": (
        IMAGE_SIGNATURE,
        f"""size = Size(x) is_filled = Cast <to = 9> (size) a = {CONV} (x, kernel)
        b = If (is_filled) <then_branch = t () => (float[N, 16, ?, ?] p) {{ p = {POOL} (a) }},
            else_branch = e () => (float[N, 16, ?, ?] q) {{ q = Identity(a) }}>
        y = GlobalAveragePool(b)""",
        (1, 3, 3, 3),
        (1, 3, 1, 1),
    ),
    "lstm": (
        "(float[N, 6, 4] x) => (float[N, 4] y)",
        """t = Transpose <perm = [1, 0, 2]> (x) s, h = LSTM <hidden_size = 4> (t, lstm, lstm)
        y = Squeeze(h, zero)""",
        (1, 6, 4),
        (0, 6, 4),
    ),
    "gru": (
        "(float[T, 1, 4] x) => (float[1, 1, 4] y)",
        "s, y = GRU <hidden_size = 4> (x, gru, gru)",
        (1, 1, 4),
        (0, 1, 4),
    ),
    "einsum": (
        "(float[N, 2, 3] x) => (float[N, 2, 2] y)",
        'y = Einsum <equation = "bik,bjk->bij"> (x, x)',
        (1, 2, 3),
        (0, 2, 3),
    ),
}
SCRIPT = """
import sys, numpy, cnnx
session = cnnx.Session(sys.argv[1])
for shape in sys.argv[2:]:
    try:
        print(session.run({"x": numpy.ones(eval(shape), "float32")})["y"].size > 0)
    except cnnx.CnnxError as error:
        print(error)
"""


def save_model(name, directory):
    constants = {"kernel": KERNEL, "divisors": [1, 1, 4, 4], "zero": [0]}
    constants |= {"lstm": np.ones((1, 16, 4), "float32"), "gru": np.ones((1, 12, 4), "float32")}
    return save_text_model(directory / "model.onnx", *MODELS[name][:2], **constants)


def save_images(directory, sizes):
    directory.mkdir()
    for index, size in enumerate(sizes):
        Image.effect_noise((size, size), 60).convert("RGB").save(directory / f"{index}.png")
    return directory


@pytest.mark.parametrize("name", MODELS)
def test_input_below_minimum_size_is_rejected(name, tmp_path):
    valid_shape, invalid_shape = map(str, MODELS[name][2:])
    arguments = [save_model(name, tmp_path), valid_shape, invalid_shape, valid_shape]
    # A subprocess isolates the test run from a crash.
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, *arguments], cwd=ROOT, text=True
    )
    before, rejection, after = output.splitlines()
    assert before == after == "True"
    assert f"'x' of shape {list(MODELS[name][3])} is too small for the model" in rejection


def test_runs_empty_input_that_model_accepts(tmp_path):
    session = cnnx.Session(save_model("pool", tmp_path))
    assert session.run({"x": np.ones((0, 3, 9, 9), "float32")})["y"].shape == (0, 16, 1, 1)


def test_ceil_mode_accepts_input_below_window(tmp_path):
    body = "y = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x)"
    session = cnnx.Session(
        save_text_model(tmp_path / "m.onnx", "(float[1, 1, L] x) => (float[1, 1, M] y)", body)
    )
    assert session.run({"x": np.float32([[[1, 2]]])})["y"].tolist() == [[[2]]]


@pytest.mark.parametrize("provider", ["cpu", "reference"])
def test_skips_small_image_and_keeps_other_results(provider, tmp_path):
    model, images = save_model("pool", tmp_path), save_images(tmp_path / "images", [1, 64, 6, 9])
    flags = ["--pixel-scale", "0..1", "--provider", provider, "-o", tmp_path / "scores.csv"]
    result = run_cli("run", model, images, *flags)
    assert result.exit_code == 2
    assert "0.png" in result.output and "2.png" in result.output
    rows = (tmp_path / "scores.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0][-5:] for row in rows] == ["1.png", "3.png"]


def test_quantize_skips_image_below_minimum_size(tmp_path):
    model, images = save_model("pool", tmp_path), save_images(tmp_path / "images", [1, 16, 20])
    options = {"max_drop": 100, "pixel_scale": "0..1", "allow_slower": True}
    report = cnnx.quantize(model, tmp_path / "int8.onnx", images, **options)
    assert report.calibration_samples == 2
    assert any("0.png" in note for note in report.notes)


def test_bench_rejects_size_below_minimum(tmp_path):
    with pytest.raises(cnnx.CnnxError, match="too small for the model"):
        cnnx.bench(save_model("pool", tmp_path), size=3, seconds=0.01)
