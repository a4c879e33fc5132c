"""Test the fused LSTMs and RNNs against LiteRT."""

import numpy as np
import onnx
import pytest
from tensorflow.lite.python import schema_py_generated as schema

import cnnx
from tests.helpers import run_onnxruntime
from tests.sources.tflite.model_builder import run_litert

BATCH_SIZE, STEP_COUNT, INPUT_SIZE, CELL_SIZE, PROJECTED_SIZE = 2, 12, 5, 16, 8
SHAPE = (BATCH_SIZE, STEP_COUNT, INPUT_SIZE)
TANH = schema.ActivationFunctionType.TANH
INPUT_SCALE, OUTPUT_SCALE, HIDDEN_SCALE = 1 / 64, 1 / 120, 1 / 128
ALL_FEATURES = "cifg peephole projection layer_norm"


def get_output_size(features):
    return PROJECTED_SIZE if "projection" in features else CELL_SIZE


def add_lstm_weights(builder, features, kind="float"):
    """Return the inputs 1 to 17 of an LSTM, and its layer normalization weights."""
    matrix_dtype = "float32" if kind == "float" else "int8"
    vector_dtype = "int16" if kind == "integer" else "float32"

    def add_gates(add_gate, count=4, is_present=True):
        first = -1 if "cifg" in features else add_gate()
        return [first, *(add_gate() for _ in range(count - 1))] if is_present else [-1] * count

    def add_bias(size, scale):
        if kind != "integer":
            return builder.add_weights((size,))
        return builder.add_constant(
            builder.rng.uniform(-0.2, 0.2, size) / scale, "int32", scale=scale
        )

    weight_scale, output_size = 0.5 / 127, get_output_size(features)
    bias_scale = 2**-10 / 32767 if "layer_norm" in features else INPUT_SCALE * weight_scale
    peephole_dtype = "int8" if kind == "hybrid" else vector_dtype
    weights = [
        *add_gates(lambda: builder.add_weights((CELL_SIZE, INPUT_SIZE), matrix_dtype)),
        *add_gates(lambda: builder.add_weights((CELL_SIZE, output_size), matrix_dtype)),
        *add_gates(
            lambda: builder.add_weights((CELL_SIZE,), peephole_dtype), 3, "peephole" in features
        ),
        *add_gates(lambda: add_bias(CELL_SIZE, bias_scale)),
        builder.add_weights((output_size, CELL_SIZE), matrix_dtype),
        add_bias(output_size, HIDDEN_SCALE * weight_scale),
    ]
    weights[-2:] = weights[-2:] if "projection" in features else [-1, -1]
    gains = add_gates(
        lambda: builder.add_weights((CELL_SIZE,), vector_dtype, 1), 4, "layer_norm" in features
    )
    return weights, gains


def add_states(builder, *sizes):
    return [builder.add_tensor((BATCH_SIZE, size), isVariable=True) for size in sizes]


def add_float_lstm(builder, features, kind):
    weights, gains = add_lstm_weights(builder, features, kind)
    size, is_time_major = get_output_size(features), "time_major" in features
    leading = SHAPE[1::-1] if is_time_major else SHAPE[:2]
    states = add_states(builder, size, CELL_SIZE)
    inputs = [builder.add_input((*leading, INPUT_SIZE)), *weights, *states, *gains]
    options = schema.UnidirectionalSequenceLSTMOptionsT(
        TANH, 0.8, 0.4, is_time_major, "asymmetric" in features
    )
    builder.add_operator(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [builder.add_output((*leading, size))], options
    )
    return builder.rng.normal(size=(*leading, INPUT_SIZE)).astype("float32")


def add_integer_lstm(builder, features):
    weights, gains = add_lstm_weights(builder, features, "integer")
    size, output = get_output_size(features), {"scale": OUTPUT_SCALE, "zero_point": -3}
    # The converter gives these three tensors different parameters in a bidirectional Keras LSTM.
    hidden, state = {"scale": HIDDEN_SCALE}, {"scale": 1.1 * OUTPUT_SCALE, "zero_point": 2}
    inputs = [
        builder.add_input(SHAPE, "int8", INPUT_SCALE, 5),
        *weights,
        builder.add_tensor((BATCH_SIZE, size), "int8", isVariable=True, **state),
        builder.add_tensor((BATCH_SIZE, CELL_SIZE), "int16", 2**-12, isVariable=True),
        *gains,
    ]
    intermediates = [builder.add_tensor((0,), "int16", 2**-12) for _ in range(4)]
    builder.add_operator(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        inputs,
        [builder.add_output((*SHAPE[:2], size), "int8", **output)],
        schema.UnidirectionalSequenceLSTMOptionsT(TANH, 10.0),
        intermediates=[*intermediates, builder.add_tensor((0,), "int8", **hidden)],
    )
    return builder.rng.integers(-128, 128, SHAPE).astype("int8")


def add_ignored_outlier(builder, x):
    """Make feature 0 large and its int8 weights zero, so that rounding erases the others."""
    x[..., 0] = 200
    for tensor in builder.graph.tensors:
        if tensor.shape == [CELL_SIZE, INPUT_SIZE]:
            builder.model.buffers[tensor.buffer].data[::INPUT_SIZE] = 0


def assert_matches_litert(source, out, arrays, tolerance):
    expected = run_litert(source, *arrays)
    for actual, y in zip(run_onnxruntime(out, *arrays), expected, strict=True):
        np.testing.assert_allclose(actual.astype("float32"), y, atol=tolerance)


@pytest.mark.parametrize("features", ["peephole time_major", "projection layer_norm", ALL_FEATURES])
def test_float_lstm(builder, features, tmp_path, out):
    x = add_float_lstm(builder, features, "float")
    cnnx.export(source := builder.write_model(tmp_path), out)
    assert_matches_litert(source, out, [x], 1e-5)


@pytest.mark.parametrize("features", ["asymmetric", ALL_FEATURES])
def test_hybrid_lstm_reproduces_rounding(builder, features, tmp_path, out):
    x = add_float_lstm(builder, features, "hybrid")
    add_ignored_outlier(builder, x)
    report = cnnx.export(source := builder.write_model(tmp_path), out, data=x)
    assert "rounds the inputs of 1 layer" in " ".join(report.notes)
    assert_matches_litert(source, out, [x], 1e-3)


@pytest.mark.parametrize(
    "features", ["", "cifg peephole", "layer_norm", "cifg projection layer_norm"]
)
def test_integer_lstm(builder, features, tmp_path, out):
    x = add_integer_lstm(builder, features)
    cnnx.export(source := builder.write_model(tmp_path), out)
    assert_matches_litert(source, out, [x], 4)


def test_detects_fault_inside_integer_lstm(builder, tmp_path, out):
    add_integer_lstm(builder, "")
    cnnx.export(builder.write_model(tmp_path), out)
    recurrent_kernel = builder.graph.tensors[builder.graph.operators[0].inputs[7]]
    recurrent_kernel.quantization.scale[0] *= 1.2
    assert cnnx.verify(out, builder.write_model(tmp_path)).first_mismatch.stage == "conversion"
    assert "Loop" in {node.op_type for node in onnx.load(out).graph.node}


@pytest.mark.parametrize(
    ("kind", "auxiliary", "is_merged"),
    [("float", "weighted", False), ("float", "backward", True), ("hybrid", "", True)],
)
def test_bidirectional_lstm(builder, kind, auxiliary, is_merged, tmp_path, out):
    features = ["peephole projection", "cifg projection"]
    sizes = list(map(get_output_size, features))
    # LiteRT misplaces the states of a batch-major LSTM with merged outputs.
    shape = (STEP_COUNT, BATCH_SIZE, INPUT_SIZE) if is_merged else SHAPE
    inputs = [builder.add_input(shape)]
    inputs += [index for text in features for index in add_lstm_weights(builder, text, kind)[0]]
    inputs += add_states(builder, sizes[0], CELL_SIZE, sizes[1], CELL_SIZE)
    inputs.append(builder.add_input(shape) if auxiliary else -1)
    for text in features:
        inputs += add_lstm_weights(builder, text)[0][:4] if auxiliary == "weighted" else [-1] * 4
    outputs = [builder.add_output((*shape[:2], n)) for n in ([sum(sizes)] if is_merged else sizes)]
    options = schema.BidirectionalSequenceLSTMOptionsT(TANH, 0.8, 0, is_merged, is_merged)
    builder.add_operator("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, options)
    arrays = list(builder.rng.normal(size=(len(builder.graph.inputs), *shape)).astype("float32"))
    if kind == "hybrid":
        add_ignored_outlier(builder, arrays[0])
    cnnx.export(
        source := builder.write_model(tmp_path), out, data=arrays[0] if kind == "hybrid" else None
    )
    assert_matches_litert(source, out, arrays, 1e-3 if kind == "hybrid" else 1e-5)


@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_rnn(builder, is_bidirectional, tmp_path, out):
    inputs, outputs = [builder.add_input(SHAPE)], []
    for size in (6, 4)[: 1 + is_bidirectional]:
        inputs += map(builder.add_weights, [(size, INPUT_SIZE), (size, size), (size,)])
        inputs += add_states(builder, size)
        outputs.append(builder.add_output((*SHAPE[:2], size)))
    if is_bidirectional:
        options = schema.BidirectionalSequenceRNNOptionsT(False, TANH)
        builder.add_operator("BIDIRECTIONAL_SEQUENCE_RNN", [*inputs, -1, -1, -1], outputs, options)
    else:
        options = schema.SequenceRNNOptionsT(False, schema.ActivationFunctionType.RELU)
        builder.add_operator("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, outputs, options)
    cnnx.export(source := builder.write_model(tmp_path), out)
    assert_matches_litert(source, out, [builder.rng.normal(size=SHAPE).astype("float32")], 1e-5)
