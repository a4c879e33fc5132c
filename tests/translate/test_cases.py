"""Compare TensorFlow, the unoptimized and optimized graphs, and the reference on small models.

The op and recurrent cases that are not in `FAST_CASES` or `FUSED_CASE_NAMES` are marked as slow.
"""

import re

import pytest

import cnnx
from tools.cases import keras_layers, keras_ops, more_layers, recurrent, regressions, tensorflow_ops
from tools.cases.catalog import CASE_TABLES
from tools.cases.compare import compare_with_source
from tools.cases.random_networks import draw_network

# CUDA has neither strings nor a kernel for suppression, and no other ops can express them.
HOST_OPS = {"NonMaxSuppression", "strings"}
FAST_OPS = """arithmetic_int8 arithmetic_int64 dilation_dynamic erfc_tail float_floor_div
    patches_dynamic relative_precision resize_area_dynamic resize_bicubic_dynamic_antialias
    resize_v1_nearest_neighbor_static_aligned scatters select_nan"""
FAST_CASES = (
    keras_layers.CASES.supported_cases
    | more_layers.CASES.supported_cases
    | regressions.CASES.supported_cases
)
FAST_CASES |= {name: tensorflow_ops.CASES[name] for name in FAST_OPS.split()}
FUSED_CASE_NAMES = [name for name in recurrent.FUSED_CASES if "keras2" not in name]
SLOW_CASES = {
    f"{table_name}/{name}": build
    for table_name, table, fast_names in (
        ("fused_recurrent", recurrent.FUSED_CASES, FUSED_CASE_NAMES),
        ("loop_recurrent", recurrent.LOOP_CASES, ["gru_swish_keras3"]),
        ("tensorflow_ops", tensorflow_ops.CASES, FAST_OPS.split()),
        ("keras_ops", keras_ops.CASES, []),
    )
    for name, build in table.supported_cases.items()
    if name not in fast_names
}
UNSUPPORTED_CASES = {
    name: (table[name], message)
    for table in CASE_TABLES.values()
    for name, message in table.expected_errors.items()
}


@pytest.mark.parametrize("name", FAST_CASES)
def test_case_matches_source(name):
    cpu_ops = compare_with_source(*FAST_CASES[name]()).cuda_cpu_ops
    assert name in FAST_OPS.split() or cpu_ops <= HOST_OPS  # Layers must stay on the GPU.


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW_CASES)
def test_op_or_recurrent_case_matches_source(name):
    compare_with_source(*SLOW_CASES[name]())


@pytest.mark.parametrize("seed", range(8))
def test_random_network_matches_source(seed):
    model, inputs, description = draw_network(seed)
    print(description)
    assert not compare_with_source(model, inputs).cuda_cpu_ops


@pytest.mark.parametrize("name", FUSED_CASE_NAMES)
def test_recurrent_layer_exports_as_fused_op(name):
    comparison = compare_with_source(*recurrent.FUSED_CASES[name]())
    assert not comparison.cuda_cpu_ops
    ops = set(comparison.op_types)
    assert ops & {"GRU", "LSTM", "RNN"}
    assert "Loop" not in ops


def test_unsupported_recurrent_activation_exports_as_loop():
    assert "Loop" in compare_with_source(*recurrent.LOOP_CASES["gru_swish_keras3"]()).op_types


def test_static_separable_resize_exports_as_two_matmuls():
    ops = compare_with_source(*keras_layers.CASES["upsample2d_lanczos3"]()).op_types
    assert [op for op in ops if op not in ("Reshape", "Transpose")] == ["MatMul"] * 2


@pytest.mark.parametrize("name", UNSUPPORTED_CASES)
def test_rejects_unsupported_case(name, tmp_path):
    build, message = UNSUPPORTED_CASES[name]
    with pytest.raises(cnnx.CnnxError, match=re.escape(message)):
        cnnx.export(build()[0], tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("policy", "note"),
    [
        ("mixed_float16", "The source computes in float16; the file computes in float32."),
        ("mixed_bfloat16", "The source computes in bfloat16; the file computes in float32."),
        ("float64", "The file computes in float64, except for Conv in float32"),
    ],
)
def test_report_notes_precision(policy, note, tmp_path):
    report = cnnx.export(keras_layers.CASES[f"policy_{policy}"]()[0], tmp_path / "m.onnx")
    assert any(actual.startswith(note) for actual in report.notes)
