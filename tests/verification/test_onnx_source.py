"""Verify one ONNX file against another, and onnxruntime against the reference executor."""

import json

import keras
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from keras import layers

import cnnx
from cnnx.metadata_keys import REWRITE_NOISE_KEY
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.canonicalize_model import canonicalize_onnx
from cnnx.passes.finalize_names import finalize_model
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.winograd.tiling import ConvGeometry, WinogradND
from cnnx.tuning.rewrites.apply_winograd import apply_winograd
from cnnx.verification import cases
from tests.model_builders import run_cli
from tests.verification.model_builders import (
    draw_normal,
    save_mutated_copy,
    save_text_graph,
    scale_kernel,
)

CONVS = """(float[n, 8, 12, 12] x) => (float[n, 8, 12, 12] c) {
    a = Conv <pads = [1, 1, 1, 1]> (x, wa)
    r = Relu(a)
    b = Conv <pads = [1, 1, 1, 1]> (r, wb)
    s = Relu(b)
    c = Conv(s, wc)
}"""
KERNELS = {
    "wa": draw_normal(8, 8, 3, 3),
    "wb": draw_normal(8, 8, 3, 3)[::-1],
    "wc": draw_normal(8, 8, 1, 1),
}


@pytest.fixture
def correct_path(tmp_path):
    return save_text_graph(tmp_path / "right.onnx", CONVS, **KERNELS)


@pytest.fixture
def faulty_path(correct_path, tmp_path):
    return save_mutated_copy(correct_path, tmp_path / "wrong.onnx", "b/Conv", scale_kernel)


def test_accepts_onnx_file_as_source(correct_path, faulty_path):
    assert cnnx.verify(correct_path, correct_path).coverage.checked == 5
    assert cnnx.verify(faulty_path, correct_path).first_mismatch.layer == "b"


def test_seed_makes_inputs_reproducible(correct_path, faulty_path):
    first, repeated, other = (
        cnnx.verify(faulty_path, correct_path, seed=seed).to_dict() for seed in (1, 1, 2)
    )
    assert first == repeated
    assert first["first_mismatch"]["worst"] != other["first_mismatch"]["worst"]


def test_reads_only_first_samples(correct_path):
    samples = np.broadcast_to(draw_normal(8, 12, 12), (10**8, 8, 12, 12))
    assert cnnx.verify(correct_path, correct_path, samples).passed


def test_reproducer_repeats_mismatch(correct_path, faulty_path, tmp_path):
    result = run_cli(
        "verify", faulty_path, "--source", correct_path, "--repro", tmp_path / "bug.onnx"
    )
    assert result.exit_code == 1
    assert "b/Conv (Conv)" in result.stdout
    assert "1.0005 times the expected value" in result.stdout

    onnx.checker.check_model(tmp_path / "bug.onnx", full_check=True)
    assert [node.name for node in onnx.load(tmp_path / "bug.onnx").graph.node] == ["b/Conv"]
    actual = cnnx.Session(tmp_path / "bug.onnx").run(dict(np.load(tmp_path / "bug.inputs.npz")))
    expected = np.load(tmp_path / "bug.expected.npz")["b"]
    np.testing.assert_allclose(actual["b"], 1.0005 * expected, atol=1e-4)


def test_json_describes_mismatch(correct_path, faulty_path):
    document = json.loads(run_cli("verify", faulty_path, "--source", correct_path, "--json").stdout)
    mismatch = document["first_mismatch"]
    assert (mismatch["layer"], mismatch["nodes"]) == ("b", ["b/Conv (Conv)"])
    assert np.shape(mismatch["heat_map"]["cells"]) == (12, 12)
    assert [row["layer"] for row in document["stretches"] if not row["passed"]] == ["b"]
    assert document["coverage"]["share"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--report", "right.onnx"], "is an input"),
        (["--repro", "wrong.onnx"], "is an input"),
        (["--report", "a.out", "--repro", "a.out"], "named twice"),
        (["--report", "missing/r.html"], "does not exist"),
        (["--repro", "."], "not a regular file"),
        (["--outputs", "b"], "Omit the source options"),
    ],
)
def test_rejects_invalid_flags(correct_path, faulty_path, flags, message, monkeypatch):
    monkeypatch.chdir(correct_path.parent)
    result = run_cli("verify", faulty_path, "--source", correct_path, *flags)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("is_large", [False, True])
def test_localizes_fault_that_needs_two_samples(is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(cases, "_MAX_SMALL_ELEMENT_COUNT", 0)
    text = """(float[n, 6] x) => (float[n, 6] y) {{
        axes = Constant <value_ints = {}> ()
        mean = ReduceMean(x, axes)
        centred = Sub(x, mean)
        y = Tanh(centred)
    }}"""
    correct_path = save_text_graph(tmp_path / "right.onnx", text.format("[1]"))
    faulty_path = save_text_graph(tmp_path / "wrong.onnx", text.format("[0, 1]"))
    assert cnnx.verify(faulty_path, correct_path).first_mismatch.layer == "mean"


def test_reports_shape_mismatch(tmp_path):
    text = "(float[n, 6] x) => (float[n, ?] y) {{ y = Concat <axis = 1> ({}) }}"
    correct_path = save_text_graph(tmp_path / "right.onnx", text.format("x, x"))
    faulty_path = save_text_graph(tmp_path / "wrong.onnx", text.format("x"))
    assert "[1, 6], expected [1, 12]" in cnnx.verify(faulty_path, correct_path).verdict


def test_ill_conditioned_file_does_not_set_own_tolerance(tmp_path):
    head = "(float[n, 64] x) => (float[n, 64] y) "
    correct_path = save_text_graph(tmp_path / "right.onnx", head + "{ y = Tanh(x) }")
    text = head + "{ a = Add(x, big)  b = Sub(a, big)  y = Tanh(b) }"
    noisy = save_text_graph(tmp_path / "noisy.onnx", text, big=np.float32(1000))
    mismatch = cnnx.verify(noisy, correct_path).first_mismatch
    assert mismatch.stage == "conversion"
    assert "in float32 it loses" in mismatch.pattern


def save_winograd_copy(path, destination, declared_error):
    model = canonicalize_onnx(ir.load(path))
    geometries = [
        ConvGeometry.from_conv(c)
        for c in map(Conv.from_node, model.graph)
        if c and c.kernel[0] == 3
    ]
    plan = {geometry: WinogradND(geometry, 4) for geometry in geometries}
    model = apply_winograd(model, plan)
    finalize_model(
        model,
        ["c"],
        {REWRITE_NOISE_KEY: declared_error or str(max(t.rounding_error for t in plan.values()))},
    )
    destination.write_bytes(serialize_model(model))
    return destination


def test_winograd_file_passes(correct_path, tmp_path):
    tuned = save_winograd_copy(correct_path, tmp_path / "tuned.onnx", declared_error=None)
    assert all(cnnx.verify(tuned, correct_path, seed=seed).passed for seed in range(3))


@pytest.mark.parametrize("head", [layers.Flatten, layers.GlobalAveragePooling2D])
@pytest.mark.parametrize("side", [12, 16])
def test_exact_tiling_causes_no_false_positive(side, head, tmp_path):
    """The tiles have the layer's element count, and the biases make any order a near match."""
    keras.utils.set_random_seed(0)
    biased = {"padding": "same", "activation": "relu", "bias_initializer": "random_normal"}
    convs = [layers.Conv2D(16, 3, **biased) for _ in range(4)]
    source = keras.Sequential(
        [keras.Input((side, side, 8)), layers.Rescaling(0.05), *convs, head()]
    )
    cnnx.export(source, tmp_path / "m.onnx")
    assert cnnx.verify(
        save_winograd_copy(tmp_path / "m.onnx", tmp_path / "tuned.onnx", None), source
    ).passed


def test_detects_reversed_rows(correct_path, tmp_path):
    text = CONVS.replace("r = Relu(a)", "f = Relu(a)  r = Gather <axis = 2> (f, rows)")
    faulty_path = save_text_graph(
        tmp_path / "flipped.onnx", text, rows=np.arange(12)[::-1], **KERNELS
    )
    assert "r/Gather (Gather)" in cnnx.verify(faulty_path, correct_path).first_mismatch.nodes


@pytest.mark.parametrize("declared_error", [None, "1", "inf", "nan", "much"])
def test_declared_rewrite_error_does_not_mask_fault(
    correct_path, faulty_path, declared_error, tmp_path
):
    mismatch = cnnx.verify(
        save_winograd_copy(faulty_path, tmp_path / "tuned.onnx", declared_error), correct_path
    ).first_mismatch
    assert "b" in mismatch.layers or declared_error not in (None, "1")


def test_localizes_runtime_fault_to_node_and_level(correct_path, tmp_path, monkeypatch):
    """Simulate an optimizer that fuses a Relu into its Conv incorrectly from one level up."""
    original_init = cnnx.Session.__init__

    def init_faulty_session(session, model, *arguments, optimization="all", **options):
        proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
        has_conv = any(node.name == "b/Conv" for node in proto.graph.node)
        for node in proto.graph.node:
            if node.name == "s/Relu" and has_conv and optimization in ("extended", "all"):
                node.op_type = "LeakyRelu"
        original_init(
            session, proto.SerializeToString(), *arguments, optimization=optimization, **options
        )

    monkeypatch.setattr(cnnx.Session, "__init__", init_faulty_session)
    report = cnnx.verify(correct_path, correct_path, repro=tmp_path / "bug.onnx")
    mismatch = report.first_mismatch
    assert (mismatch.stage, mismatch.optimization) == ("runtime", "extended")
    assert mismatch.nodes == ("b/Conv (Conv)", "s/Relu (Relu)")
    assert "The conversion is correct" in report.verdict
    assert len(onnx.load(tmp_path / "bug.onnx").graph.node) == 2
    assert cnnx.verify(correct_path).first_mismatch.layer == "s"


def test_reports_fallback_op(tmp_path):
    text = "(float[n, 6] x) => (float[n, 6] y) {{ g = com.microsoft.{}(x)  y = Tanh(g) }}"
    files = [
        save_text_graph(tmp_path / f"{op}.onnx", text.format(op)) for op in ("Gelu", "QuickGelu")
    ]
    for path in files:
        model = onnx.load(path)
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        onnx.save(model, path)
    report = cnnx.verify(files[0], files[0])
    assert report.passed
    assert "does not support Gelu" in report.notes[-1]
    assert cnnx.verify(files[1], files[0]).first_mismatch.layer == "g"
