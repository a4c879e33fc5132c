"""Test the state of TFLite files against consecutive calls of the unmodified file in LiteRT."""

import json

import numpy as np
import onnx
import pytest
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

import cnnx
from tests.sources.model_files import write_file
from tests.sources.tflite import test_recurrent_operators as recurrent
from tests.sources.tflite.model_builder import create_litert_interpreter

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter", "ignore:Statistics")
BATCH_SIZE, INPUT_SIZE, CELL_SIZE = recurrent.BATCH_SIZE, recurrent.INPUT_SIZE, recurrent.CELL_SIZE
FRAME_COUNT, CHANNEL_COUNT, CALL_COUNT = 12, 48, 16
RNG = np.random.default_rng(0)
FRAMES = RNG.uniform(-1, 1, (CALL_COUNT, 1, 1, CHANNEL_COUNT)).astype("float32")
KERNEL = RNG.normal(0, 0.05, (FRAME_COUNT, CHANNEL_COUNT, 4)).astype("float32")
STEPS = RNG.normal(size=(CALL_COUNT, BATCH_SIZE, INPUT_SIZE)).astype("float32")
INTEGER_STEPS = RNG.integers(-128, 128, STEPS.shape).astype("int8")
RELU = schema.ActivationFunctionType.RELU


def assert_stream_matches(source, out, steps, tolerance):
    interpreter, session = create_litert_interpreter(source), cnnx.Session(out)
    interpreter.allocate_tensors()
    state, pairs = session.get_initial_state(), json.loads(session.metadata["cnnx.state"])
    for x in steps:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        expected = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        outputs = session.run({session.inputs[0].name: x} | state)
        state = {pair["input"]: outputs[pair["output"]] for pair in pairs}
        actual = outputs[session.outputs[0].name].astype("float32")
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def convert_module(module, function, directory, **options):
    traced = tf.function(function, autograph=False)
    concrete = traced.get_concrete_function(tf.TensorSpec(FRAMES.shape[1:], name="x"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], module)
    for name, value in options.items():
        setattr(converter, name, value)
    return write_file(directory / "model.tflite", converter.convert())


def convert_streaming_convolution(directory, **options):
    module = tf.Module()
    module.frames = tf.Variable(tf.zeros((1, FRAME_COUNT - 1, CHANNEL_COUNT)), name="frames")
    module.total = tf.Variable([[[1.0, 2.0, 3.0, 4.0]]], name="total")
    module.calls = tf.Variable(0.0, name="calls")

    def compute_step(x):
        window = tf.concat([module.frames, x], 1)
        module.frames.assign(window[:, 1:])
        module.calls.assign(module.calls + 1)
        y = tf.tanh(tf.nn.conv1d(window, KERNEL, 1, "VALID"), name="features")
        return module.total.assign(module.total / 2 + y) * 2

    return convert_module(module, compute_step, directory, **options)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-5), ({"optimizations": [tf.lite.Optimize.DEFAULT]}, 0.05)],
)
def test_streaming_convolution(options, tolerance, tmp_path, out):
    cnnx.export(source := convert_streaming_convolution(tmp_path, **options), out)
    initial = cnnx.Session(out).get_initial_state().values()
    assert sorted(x.sum() for x in initial) == [0, 10]  # No output reads `calls`.
    assert_stream_matches(source, out, FRAMES, tolerance)


@pytest.mark.parametrize("quantizes_variables", [False, True])
def test_calibrated_streaming_convolution(quantizes_variables, tmp_path, out):
    source = convert_streaming_convolution(
        tmp_path,
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: ([x] for x in FRAMES),
        _experimental_variable_quantization=quantizes_variables,
    )
    cnnx.export(source, out)
    dtypes = {x.dtype.name for x in cnnx.Session(out).get_initial_state().values()}
    assert dtypes == {"int8" if quantizes_variables else "float32"}
    assert_stream_matches(source, out, FRAMES, 0.2)


def test_detects_wrong_float_weight_of_oldest_frame(tmp_path, out):
    cnnx.export(source := convert_streaming_convolution(tmp_path), out)
    content, row = source.read_bytes(), KERNEL[0, :, 0]
    source.write_bytes(content.replace(row.tobytes(), (-row).tobytes()))
    assert cnnx.verify(out, source).first_mismatch.stage == "conversion"


def test_outputs_option_omits_later_variables(tmp_path, out):
    cnnx.export(convert_streaming_convolution(tmp_path), out, outputs="features")
    shapes = [x.shape for x in cnnx.Session(out).get_initial_state().values()]
    assert shapes == [(1, FRAME_COUNT - 1, CHANNEL_COUNT)]


@pytest.mark.parametrize("construct", ["loop", "branch"])
def test_variable_in_control_flow(construct, tmp_path, out):
    module = tf.Module()
    module.total = tf.Variable(tf.ones(FRAMES.shape[1:]))

    def compute_step(x):
        def update_total(index):
            module.total.assign(module.total * 0.9 + x)
            return [index + 1]

        if construct == "loop":
            tf.while_loop(lambda index: index < 3, update_total, [0])
        else:
            tf.cond(x[0, 0, 0] > 0, lambda: update_total(tf.size(x)), lambda: [tf.size(x)])
        return module.total * x

    cnnx.export(source := convert_module(module, compute_step, tmp_path), out)
    assert_stream_matches(source, out, FRAMES, 1e-5)


def add_handle(builder):
    handle = builder.add_tensor((), "resource")
    builder.add_operator("VAR_HANDLE", [], [handle], schema.VarHandleOptionsT("", "frames"))
    return handle


def add_int8_delay_line(builder, is_initialized=True):
    """Add a dense layer over the last frames, and return the data of its kernel."""
    params, state_shape = ("int8", 1 / 64, 5), (1, FRAME_COUNT - 1, INPUT_SIZE)
    x, state = (
        builder.add_input((1, 1, INPUT_SIZE), *params),
        builder.add_tensor(state_shape, *params),
    )
    window = builder.add_tensor((1, FRAME_COUNT, INPUT_SIZE), *params)
    shifted = builder.add_tensor(state_shape, *params)
    bounds = [builder.add_constant(vector, "int32") for vector in ((0, 1, 0), state_shape)]
    kernel = builder.add_weights((6, FRAME_COUNT * INPUT_SIZE), "int8")
    data = builder.model.buffers[-1].data
    if is_initialized:
        builder.add_operator("CALL_ONCE", [], [], schema.CallOnceOptionsT(1))
    builder.add_operator("READ_VARIABLE", [handle := add_handle(builder)], [state])
    builder.add_operator("CONCATENATION", [state, x], [window], schema.ConcatenationOptionsT(1))
    builder.add_operator("SLICE", [window, *bounds], [shifted])
    builder.add_operator("ASSIGN_VARIABLE", [handle, shifted], [])
    y, options = builder.add_output((1, 6), "int8", 1 / 16), schema.FullyConnectedOptionsT()
    builder.add_operator("FULLY_CONNECTED", [window, kernel, -1], [y], options)
    builder.add_subgraph()
    initial = builder.add_constant(np.full(state_shape, 5), "int8", scale=1 / 64, zero_point=5)
    builder.add_operator("ASSIGN_VARIABLE", [add_handle(builder), initial], [])
    return data


def test_int8_resource_variable(builder, tmp_path, out):
    add_int8_delay_line(builder)
    cnnx.export(source := builder.write_model(tmp_path), out)
    (initial,) = cnnx.Session(out).get_initial_state().values()
    assert initial.dtype == "int8"
    assert (initial == 5).all()
    assert_stream_matches(source, out, INTEGER_STEPS[:, :1, None], 1)


def test_detects_wrong_weight_of_oldest_frame(builder, tmp_path, out):
    kernel = add_int8_delay_line(builder)
    cnnx.export(builder.write_model(tmp_path), out)
    kernel[:INPUT_SIZE] ^= 64
    assert cnnx.verify(out, builder.write_model(tmp_path)).first_mismatch.stage == "conversion"


def test_detects_wrong_initial_value_in_int8_file(builder, tmp_path, out):
    add_int8_delay_line(builder)
    cnnx.export(source := builder.write_model(tmp_path), out)
    model = onnx.load(out)
    entry = next(entry for entry in model.metadata_props if entry.key == "cnnx.state")
    entry.value = entry.value.replace('"initial": 5', '"initial": 0')
    onnx.save(model, out)
    assert "initial value" in cnnx.verify(out, source).first_mismatch.problem


def test_rejects_uninitialized_variable(builder, tmp_path, out):
    add_int8_delay_line(builder, is_initialized=False)
    with pytest.raises(cnnx.CnnxError, match="READ_VARIABLE"):
        cnnx.export(builder.write_model(tmp_path), out)


def export_hybrid(builder, tmp_path, out):
    """Export with data on which rounding matters. Return the source and the data."""
    recurrent.add_ignored_outlier(builder, steps := STEPS.copy())
    report = cnnx.export(source := builder.write_model(tmp_path), out, data=np.vstack(steps))
    assert "rounds the inputs of 1 layer" in " ".join(report.notes)
    return source, steps


def assert_float_step_matches(builder, kind, tmp_path, out):
    if kind == "hybrid":
        source, steps = export_hybrid(builder, tmp_path, out)
    else:
        cnnx.export(source := builder.write_model(tmp_path), out)
        steps = STEPS
    assert_stream_matches(source, out, steps, 1e-3 if kind == "hybrid" else 1e-5)


@pytest.mark.parametrize("kind", ["float", "hybrid"])
def test_rnn(builder, kind, tmp_path, out):
    dtype = "float32" if kind == "float" else "int8"
    inputs = [builder.add_input(STEPS.shape[1:])]
    inputs += [builder.add_weights((CELL_SIZE, size), dtype) for size in (INPUT_SIZE, CELL_SIZE)]
    inputs += [builder.add_weights((CELL_SIZE,)), *recurrent.add_states(builder, CELL_SIZE)]
    outputs = [builder.add_output((BATCH_SIZE, CELL_SIZE))]
    builder.add_operator("RNN", inputs, outputs, schema.RNNOptionsT(recurrent.TANH))
    assert_float_step_matches(builder, kind, tmp_path, out)


@pytest.mark.parametrize(
    ("kind", "features"), [("float", ""), ("float", recurrent.ALL_FEATURES), ("hybrid", "peephole")]
)
def test_lstm(builder, kind, features, tmp_path, out):
    weights, gains = recurrent.add_lstm_weights(builder, features, kind)
    size = recurrent.get_output_size(features)
    states = recurrent.add_states(builder, size, CELL_SIZE)
    inputs = [builder.add_input(STEPS.shape[1:]), *weights, *states, *gains * bool(features)]
    outputs = [builder.add_output((BATCH_SIZE, size))]
    builder.add_operator("LSTM", inputs, outputs, schema.LSTMOptionsT(recurrent.TANH, 0.8, 0.4))
    assert_float_step_matches(builder, kind, tmp_path, out)


@pytest.mark.parametrize("features", ["", "cifg projection layer_norm"])
def test_integer_lstm(builder, features, tmp_path, out):
    recurrent.add_integer_lstm(builder, features)
    sequence, graph = builder.graph.operators.pop(), builder.graph
    for index in (*graph.inputs, *graph.outputs):
        del graph.tensors[index].shape[1]
    options = schema.LSTMOptionsT(recurrent.TANH, 10.0)
    builder.add_operator(
        "LSTM", sequence.inputs, sequence.outputs, options, intermediates=sequence.intermediates
    )
    cnnx.export(source := builder.write_model(tmp_path), out)
    assert_stream_matches(source, out, INTEGER_STEPS, 4)


@pytest.mark.parametrize("kind", ["float", "hybrid"])
def test_svdf(builder, kind, tmp_path, out):
    dtype, memory_size, rank = "float32" if kind == "float" else "int8", 7, 2
    inputs = [builder.add_input(STEPS.shape[1:])]
    inputs += [builder.add_weights((CELL_SIZE, size), dtype) for size in (INPUT_SIZE, memory_size)]
    inputs.append(builder.add_weights((CELL_SIZE // rank,)))
    inputs += recurrent.add_states(builder, CELL_SIZE * memory_size)
    outputs = [builder.add_output((BATCH_SIZE, CELL_SIZE // rank))]
    builder.add_operator("SVDF", inputs, outputs, schema.SVDFOptionsT(rank, RELU))
    assert_float_step_matches(builder, kind, tmp_path, out)


def test_integer_svdf(builder, tmp_path, out):
    memory_size, state_scale = 7, 2**-12
    bias = builder.rng.integers(-(10**7), 10**7, CELL_SIZE)
    inputs = [
        builder.add_input(STEPS.shape[1:], "int8", 1 / 64, 5),
        builder.add_weights((CELL_SIZE, INPUT_SIZE), "int8"),
        builder.add_weights((CELL_SIZE, memory_size), "int16"),
        builder.add_constant(bias, "int32", scale=state_scale * 0.5 / 32767),
        builder.add_tensor(
            (BATCH_SIZE, CELL_SIZE * memory_size), "int16", state_scale, isVariable=True
        ),
    ]
    outputs = [builder.add_output((BATCH_SIZE, CELL_SIZE), "int8", 1 / 40, -3)]
    builder.add_operator("SVDF", inputs, outputs, schema.SVDFOptionsT(1, RELU))
    cnnx.export(source := builder.write_model(tmp_path), out)
    assert_stream_matches(source, out, INTEGER_STEPS, 1)
