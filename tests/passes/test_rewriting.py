"""Tests of rule names, match counts and error reporting in the pass infrastructure."""

import logging
from collections import Counter

import onnx_ir as ir
import pytest

from cnnx.errors import CnnxError
from cnnx.passes.pipeline import run_passes
from cnnx.passes.rewriting import MATCH_COUNTS, ModelPass, RewritePass, Rule
from cnnx.targets import X86
from tests.passes.networks import NetworkBuilder


@pytest.fixture
def model():
    """Two decomposed Clips, and one Sqrt of a constant."""
    net = NetworkBuilder(0, 4)
    clips = [net.op.Max(net.op.Min(net.x, high), 0) for high in (1, 2)]
    return net.build_model(net.op.Pow(net.op.Add(*clips), net.op.Sqrt(4.0)))


def create_failing_pass(kind, error):
    def raise_error(*_):
        raise error

    return ModelPass(raise_error) if kind == "model" else RewritePass([Rule(("Pow",), raise_error)])


def test_x86_rules_and_passes_have_distinct_names():
    passes = [*X86.passes, *X86.float_passes]
    # The simplification rules run in two passes, and the set counts each of them once.
    rules = {rule for stage in passes if isinstance(stage, RewritePass) for rule in stage.rules}
    names = [rule.name for rule in rules]
    names += [repr(stage) for stage in passes if isinstance(stage, ModelPass)]
    assert {"fuse_clip", "split_conv_inputs", "decompose_nearest_resize_conv"} <= set(names)
    assert [name for name, count in Counter(names).items() if count > 1] == []
    assert all(name.isidentifier() and not name.startswith("_") for name in names)


def test_records_match_counts_on_optimized_copy(model):
    counts = X86.optimize(model).meta[MATCH_COUNTS]
    assert counts["fuse_clip"] == 2
    assert counts["fold_constants"] >= 1
    assert "hoist_stride" not in counts
    assert MATCH_COUNTS not in model.meta


def test_resets_match_counts_for_each_optimization(model):
    optimized = X86.optimize(model)
    assert "fuse_clip" not in X86.optimize(optimized).meta[MATCH_COUNTS]
    assert optimized.meta[MATCH_COUNTS]["fuse_clip"] == 2


def test_logs_match_counts(model, caplog):
    with caplog.at_level(logging.INFO, logger="cnnx.passes"):
        counts = X86.optimize(model).meta[MATCH_COUNTS]
    assert ("cnnx.passes", logging.INFO, "Matches of fuse_clip: 2") in caplog.record_tuples
    logged = Counter()
    for name, count in (record.args for record in caplog.records if record.name == "cnnx.passes"):
        logged[name] += count
    assert dict(logged) == dict(counts)


@pytest.mark.parametrize("kind", ["model", "rewrite"])
def test_internal_error_names_failing_pass(model, kind):
    error = IndexError("axis 4")
    with pytest.raises(ir.passes.PassError, match="running the 'raise_error' pass") as raised:
        run_passes(model, [*X86.passes, create_failing_pass(kind, error)])
    assert raised.value.__cause__ is error


@pytest.mark.parametrize("error_type", [CnnxError, MemoryError])
def test_user_facing_error_is_not_wrapped(model, error_type):
    with pytest.raises(error_type, match="too large"):
        run_passes(model, [create_failing_pass("model", error_type("too large"))])
