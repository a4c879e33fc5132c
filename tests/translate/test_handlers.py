"""Test user-registered handlers, and the errors for unsupported ops and handler crashes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import cnnx
from cnnx.errors import HandlerError
from cnnx.translate.registry import HANDLERS
from tests.helpers import count_file_ops, run_onnxruntime
from tools.cases.builders import build_function_case
from tools.cases.compare import compare_with_source

X = np.float32([[-2, -0.5, 0.25, 3]])


@pytest.fixture(autouse=True)
def isolated_registry():
    original_handlers = dict(HANDLERS)
    yield
    HANDLERS.clear()
    HANDLERS.update(original_handlers)


@pytest.fixture
def model():
    layer = keras.layers.Lambda(lambda x: tf.math.bessel_i0(tf.tanh(x)), name="kaiser")
    return keras.Sequential([keras.Input((4,)), layer])


def emit_bessel(op, x, term_count):
    square, total = op.Mul(op.Mul(x, x), 0.25), 1
    for n in range(term_count, 0, -1):
        total = op.Add(op.Mul(op.Div(square, n * n), total), 1)
    return total


def test_unsupported_op_error_names_op_layer_and_next_step(model, tmp_path):
    with pytest.raises(
        cnnx.UnsupportedOpsError, match=r"(?s)BesselI0 in 'kaiser'.*register_handler"
    ):
        cnnx.export(model, tmp_path / "m.onnx")


def test_user_handler_translates_op(model, tmp_path):
    cnnx.register_handler("BesselI0")(lambda op, node, x: emit_bessel(op, x, 6))
    cnnx.export(model, tmp_path / "m.onnx")
    np.testing.assert_allclose(run_onnxruntime(tmp_path / "m.onnx", X)[0], np.i0(np.tanh(X)), 1e-6)


def test_incorrect_handler_fails_verification(model, tmp_path):
    cnnx.register_handler("BesselI0")(lambda op, node, x: emit_bessel(op, x, 2))
    with pytest.raises(cnnx.VerificationError):
        cnnx.export(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_user_handler_overrides_builtin_and_reads_attributes(tmp_path):
    @cnnx.register_handler("LeakyRelu")
    def translate_leaky_relu(op, node, x):
        return op.Max(x, op.Mul(x, node.attr("alpha")))

    cnnx.export(build_function_case(lambda x: tf.nn.leaky_relu(x, 0.3), X)[0], tmp_path / "m.onnx")
    assert count_file_ops(tmp_path / "m.onnx") == {"Mul": 1, "Max": 1}


def reject_op(op, node, x):
    raise cnnx.Untranslatable("its input must be small")


@pytest.mark.parametrize(
    ("handler", "reason"),
    [(reject_op, "its input must be small"), (lambda op, node, x: None, "its output")],
)
def test_op_that_handler_rejects_is_unsupported(model, handler, reason, tmp_path):
    cnnx.register_handler("BesselI0")(handler)
    with pytest.raises(cnnx.UnsupportedOpsError, match=f"BesselI0 in 'kaiser': .*{reason}"):
        cnnx.export(model, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("handler", "reason"),
    [
        (lambda op, node, x: op.Bessel(x), "Bessel"),
        (lambda op, node, x: op.Add(x), "input size 1"),
        (lambda op, node: None, "takes 2 positional arguments"),
        (lambda op, node, x: 1.0, "must return one ONNX value"),
        (lambda op, node, x: [x, x], "must return one ONNX value"),
    ],
)
def test_crash_in_user_handler_is_reported_as_bug(model, handler, reason, tmp_path):
    cnnx.register_handler("BesselI0")(handler)
    with pytest.raises(HandlerError, match=f"BesselI0 raised .* 'kaiser': .*{reason}") as raised:
        cnnx.export(model, tmp_path / "m.onnx")
    assert "Fix your handler" in str(raised.value)


def test_crash_in_builtin_handler_is_reported_as_bug(monkeypatch, tmp_path):
    monkeypatch.setitem(HANDLERS, "Relu", HANDLERS["Conv2D"])
    with pytest.raises(HandlerError, match="bug in cnnx") as raised:
        cnnx.export(build_function_case(lambda x: tf.nn.relu(x), X)[0], tmp_path / "m.onnx")
    assert isinstance(raised.value.__cause__, TypeError)


@pytest.mark.parametrize("names", [(), (reject_op,)])
def test_register_handler_requires_op_names(names):
    with pytest.raises(cnnx.CnnxError, match="names of TensorFlow ops"):
        cnnx.register_handler(*names)


@pytest.mark.parametrize("count", [0, 1, 2, 16, 17])
def test_lookup_table_matches_for_present_and_absent_keys(count):
    keys = np.random.default_rng(0).permutation(40)[:count] - 20
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)
    table.insert(keys, np.float32(keys) / 2)
    compare_with_source(*build_function_case(table.lookup, np.arange(-22, 23).reshape(3, 15)))


def test_rejects_table_modified_at_inference():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)

    def insert_and_look_up(x):
        table.insert(x, x)
        return table.lookup(x)

    with pytest.raises(cnnx.UnsupportedOpsError, match="initialized before inference"):
        compare_with_source(*build_function_case(insert_and_look_up, np.arange(3)))
