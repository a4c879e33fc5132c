"""Run ONNX's node tests through the backend interface."""

import numpy as np
import onnx
import pytest

from cnnx import reference
from cnnx.errors import CnnxError
from tools import run_onnx_conformance


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in run_onnx_conformance.load_node_tests()}


@pytest.fixture(scope="module")
def outcomes(cases):
    return {name: run_onnx_conformance.run_node_test(case) for name, case in cases.items()}


def test_pinned_node_tests_pass(outcomes):
    pinned = outcomes.keys() & set(run_onnx_conformance.PINNED_TESTS_PATH.read_text().split())
    assert len(pinned) >= 2000
    assert {name: outcomes[name] for name in pinned if outcomes[name][0] != "passed"} == {}


def test_no_node_test_crashes_or_mismatches(outcomes):
    assert {k: v for k, v in outcomes.items() if v[0] not in ("passed", "rejected")} == {}


@pytest.mark.parametrize(("dtype", "expected_first"), [(None, 3e-9), (np.float32, 0)])
def test_log_sum_rounds_once_without_working_dtype(dtype, expected_first):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 11]>
        g(float[5, 3] x) => (float[5] y) { s = ReduceSum<axes=[1], keepdims=0>(x) y = Log(s) }""")
    x = np.float32([[1e-9, 1, 2e-9], [0.5, 0.5, 0.25], [3, -2.25, 0], [7, 1, 2], [0, 0, 0]])
    expected = [expected_first, *np.log([1.25, 0.75, 10]), -np.inf]
    np.testing.assert_allclose(reference.run(model, {"x": x}, dtype)["y"], expected, 1e-6)


def test_node_tests_cover_every_function_body_op(cases, outcomes):
    passed = (case for name, case in cases.items() if outcomes[name][0] == "passed")
    exercised = {node.op_type for case in passed for node in case.model.graph.node}
    assert set(reference.supported_ops()) - set(dir(reference.ops)) <= exercised


def test_backend_runs_single_node():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    outputs = reference.Backend.run_node(node, [np.float16([1, 5]), np.float16(2)])
    np.testing.assert_array_equal(outputs["y"], np.float16([1, 2]), strict=True)
    with pytest.raises(CnnxError, match="CUDA"):
        reference.Backend.run_node(node, [], "CUDA")
