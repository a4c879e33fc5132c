"""Run ONNX's node tests through `cnnx.reference.Backend` and count the outcomes.

python -m tools.run_onnx_conformance          # print the counts and every mismatch
python -m tools.run_onnx_conformance --pin    # also rewrite the set that the tests require to pass
"""

import argparse
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

from cnnx.reference import Backend, UnsupportedOpError

PINNED_TESTS_PATH = Path(__file__).parents[1] / "tests" / "reference" / "passing_node_tests.txt"


def load_node_tests() -> list[TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some test cases overflow deliberately.
        return load_model_tests(kind="node")


def run_node_test(case: TestCase) -> tuple[str, str]:
    """Return the outcome ("passed", "rejected", "mismatch" or "crashed") and its reason."""
    for node in case.model.graph.node:
        if node.op_type.startswith("Random"):
            return "rejected", f"{node.op_type}: the expected draws are those of one generator"
    try:
        for inputs, expected in case.data_sets:
            _compare_values(list(Backend.prepare(case.model).run(inputs)), list(expected), case)
    except UnsupportedOpError as error:
        return "rejected", f"{error.node.op_type}: {error.reason}"
    except AssertionError as error:
        return "mismatch", re.sub(r"\s+", " ", str(error))
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    return "passed", ""


def _compare_values(actual: Any, expected: Any, case: TestCase) -> None:
    if isinstance(expected, onnx.TensorProto):
        expected = onnx.numpy_helper.to_array(expected)
    if expected is None:
        assert actual is None, "expected an empty optional"
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), "lengths differ"
        for pair in zip(actual, expected, strict=True):
            _compare_values(*pair, case)
    else:
        _compare_arrays(actual, np.asarray(expected), case)


def _compare_arrays(actual: np.ndarray, expected: np.ndarray, case: TestCase) -> None:
    assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    if expected.dtype.kind in "OSU":
        np.testing.assert_array_equal(actual.astype(str), expected.astype(str))
        return
    assert actual.dtype == expected.dtype, f"dtype {actual.dtype}, not {expected.dtype}"
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    # ONNX's own runner allows bfloat16 two units in the last place.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    wide_dtype = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(
        actual.astype(wide_dtype), expected.astype(wide_dtype), rtol, case.atol
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pin", action="store_true", help="rewrite the pinned passing set")
    pin = parser.parse_args().pin
    outcomes = {case.name: run_node_test(case) for case in load_node_tests()}
    counts = Counter(outcome for outcome, _ in outcomes.values())
    rejections = Counter(reason for outcome, reason in outcomes.values() if outcome == "rejected")
    for reason, count in sorted(rejections.items()):
        print(f"rejected {count:3} x {reason}")
    for name, (outcome, reason) in outcomes.items():
        if outcome in ("mismatch", "crashed"):
            print(f"{outcome} {name}: {reason[:200]}")
    summary = (f"{counts[kind]} {kind}" for kind in ("passed", "rejected", "mismatch", "crashed"))
    print(f"{len(outcomes)} node tests of onnx {onnx.__version__}: {', '.join(summary)}")
    if pin:
        passed = sorted(name for name, (outcome, _) in outcomes.items() if outcome == "passed")
        PINNED_TESTS_PATH.write_text("".join(f"{name}\n" for name in passed))


if __name__ == "__main__":
    main()
