"""A model that assigns variables exports with its state as extra inputs and outputs."""

import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras

import cnnx
from cnnx.state import get_next_state, parse_state
from tests.helpers import count_file_ops
from tests.sources import model_files

SPEC = tf.TensorSpec((2, 3), name="x")
v1 = tf.compat.v1


def assert_same_stream(path, call, shape, state_count):
    """Compare consecutive calls, which also fails if the export advanced the model's state."""
    session = cnnx.Session(path)
    variables, state = parse_state(session.metadata), session.get_initial_state()
    assert len(state) == state_count
    assert [spec.name for spec in session.inputs[1:]] == list(state)
    steps = np.random.default_rng(0).normal(size=(6, *shape)).astype("float32")
    if len(shape) == 3:
        steps[1:, 0, 1] = steps[2, -1] = 0  # Masked steps, and a fully masked sequence.
    for x in steps:
        outputs = session.run({session.inputs[0].name: x} | state)
        state = get_next_state(variables, outputs)
        expected = tf.nest.flatten(call(tf.constant(x)))
        for spec, array in zip(
            session.outputs[: len(outputs) - state_count], expected, strict=True
        ):
            np.testing.assert_allclose(outputs[spec.name], array, atol=1e-5, rtol=1e-5)


def build_keras_model(library, shape, *layers):
    library.utils.set_random_seed(0)
    x = y = library.Input(batch_shape=shape)
    for layer in layers:
        y = layer(y)
    return library.Model(x, y)


def build_recurrent_stack(library):
    layers, options = library.layers, {"stateful": True, "return_sequences": True}
    return build_keras_model(
        library,
        (2, 4, 3),
        layers.Masking(),
        layers.LSTM(3, **options),
        layers.Bidirectional(layers.GRU(2, **options)),
        layers.RNN([layers.SimpleRNNCell(2), layers.GRUCell(3)], stateful=True),
    )


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_recurrent_layers_start_from_the_state_at_export(library, out):
    model = build_recurrent_stack(library)
    model(np.ones((2, 4, 3), "float32"))
    report = cnnx.export(model, out)
    assert report.coverage.share == 1
    assert_same_stream(out, model, (2, 4, 3), state_count=6)
    assert "Loop" not in count_file_ops(out)


@pytest.mark.parametrize(
    ("library", "name"), [(keras, "m.keras"), (tf_keras, "m.h5"), (tf_keras, "saved_model")]
)
def test_keras_files(library, name, tmp_path, out):
    model = build_keras_model(library, (2, 4, 3), library.layers.LSTM(3, stateful=True))
    model.save(tmp_path / name)
    cnnx.export(tmp_path / name, out)
    assert_same_stream(out, model, (2, 4, 3), state_count=2)


def test_convolutional_lstm(out):
    layer = keras.layers.ConvLSTM1D(2, 2, stateful=True)
    model = build_keras_model(keras, (1, 2, 4, 3), layer)
    cnnx.export(model, out)
    assert_same_stream(out, model, (1, 2, 4, 3), state_count=2)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_subclassed_model_keeps_its_state_and_batch_size(library, is_built, out):
    class Recurrent(library.Model):
        def __init__(self):
            super().__init__()
            # ONNX's RNN has no SELU, so this layer is traced as a loop.
            self.rnn = library.layers.SimpleRNN(2, "selu", stateful=True, bias_initializer="ones")

        def call(self, x):
            return self.rnn(x)

    model, data = Recurrent(), np.ones((2, 4, 3), "float32")
    if is_built:
        model(data)
    report = cnnx.export(model, out, data=data)
    assert report.inputs[0].shape == (2 if is_built else 1, 4, 3)
    assert cnnx.Session(out).get_initial_state()["state_0"].any() == is_built
    assert_same_stream(out, model, report.inputs[0].shape, state_count=1)


def delay_input(m, x):
    previous = m.a.read_value()
    m.a.assign(x)
    return previous


def chain_variables(m, x):
    y = x + m.b
    m.b.assign_sub(m.a)
    m.a.assign_add(x)
    m.step.assign_add(1)
    return y


def assign_slices(m, x):
    m.a[:, 1:].assign(m.a[:, :-1])
    m.a[..., 0].assign(x[:, 0])
    m.b[m.step % 2].assign(x[0])
    m.step.assign_add(1)
    return m.a + m.b


def scatter_rows(m, x):
    m.a.scatter_add(tf.IndexedSlices(x, [1, 1]))
    m.a.scatter_max(tf.IndexedSlices(x[:1], [0]))
    m.a.scatter_mul(tf.IndexedSlices(0.5, [0, 1, 1]))
    m.b.scatter_nd_update([[0, 2], [1, 0]], x[0, :2])
    m.b.scatter_nd_sub([[1]], x[:1])
    return tf.gather(m.a, [1, 0]) + m.b.gather_nd([[1]])


def call_functions(m, x):
    accumulate = tf.function(lambda x: m.a.assign(m.a / 2 + x).read_value())
    scale = tf.function(lambda x: m.a * x)
    return scale(x) + accumulate(x) - scale(x + 1) * accumulate(-2 * x)


def assign_in_branches(m, x):
    if x[0, 0] > 0:
        m.a.assign_add(x)
        m.step.assign_add(1)
    index = tf.cast(x[0, 1] > 0, tf.int32)
    return m.a + tf.switch_case(index, [lambda: m.b.assign(x) * 2, lambda: m.b * x])


def assign_in_loop(m, x):
    for row in x:
        m.a.assign(m.a / 2 + row)
        x += m.a
    return x


def use_scratch_variable(m, x):
    m.a.assign(x * 2)
    m.b.assign_add(x)
    return m.a + 1


def apply_pruning_mask(m, x):
    m.a.assign(m.a * m.mask)
    m.step.assign_add(1)
    return m.a * x


def read_before_constant_update(m, x):
    y = m.a * x
    m.a.assign(m.a * m.mask)
    return y


STATE_COUNTS = {
    delay_input: 1,
    chain_variables: 2,
    assign_slices: 3,
    scatter_rows: 2,
    call_functions: 1,
    assign_in_branches: 2,
    assign_in_loop: 1,
    use_scratch_variable: 0,
    apply_pruning_mask: 0,
    read_before_constant_update: 1,
}


def build_module(update):
    module = tf.Module()
    module.a = tf.Variable(np.arange(1, 7, dtype="float32").reshape(2, 3), name="a")
    module.b, module.step = tf.Variable(tf.ones((2, 3)), name="b"), tf.Variable(0, name="step")
    module.mask = tf.Variable([1.0, 0, 1])
    module.call = tf.function(lambda x: update(module, x), input_signature=[SPEC])
    return module


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("update", STATE_COUNTS)
def test_variable_updates(update, is_saved, tmp_path, out):
    module = build_module(update)
    if is_saved:
        tf.saved_model.save(module, tmp_path / "saved", signatures=module.call)
    cnnx.export(tmp_path / "saved" if is_saved else module.call, out)
    assert_same_stream(out, module.call, (2, 3), STATE_COUNTS[update])


@pytest.mark.parametrize("is_saved", [False, True])
def test_inner_output_keeps_its_state(is_saved, tmp_path, out):
    def accumulate(m, x):
        total = tf.add(m.a, x, name="total")
        m.a.assign(total)
        return total * m.b.assign_add(x)

    module = build_module(accumulate)
    tf.saved_model.save(module, tmp_path / "saved", signatures=module.call)
    cnnx.export(tmp_path / "saved" if is_saved else module.call, out, outputs="total")
    assert_same_stream(out, module.a.assign_add, (2, 3), state_count=1)


def test_metadata_has_a_fill_value_or_a_nested_list(out):
    cnnx.export(build_module(chain_variables).call, out)
    (entry,) = (p.value for p in onnx.load(out).metadata_props if p.key == "cnnx.state")
    assert json.loads(entry) == [
        {"input": "state_0", "output": "next_state_0", "initial": 1},
        {"input": "state_1", "output": "next_state_1", "initial": [[1, 2, 3], [4, 5, 6]]},
    ]


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_training_residue_is_no_state(library, out):
    class BatchStatistics(library.layers.Layer):
        def build(self, shape):
            self.norm, self.mean = library.layers.BatchNormalization(), library.metrics.Mean()
            self.norm.build(shape)

        def call(self, x):
            self.mean.update_state(x)
            return self.norm(x, training=True)

    model = build_keras_model(library, (2, 4, 4, 3), BatchStatistics())
    before = [variable.numpy() for variable in model.variables]
    cnnx.export(model, out)
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert_same_stream(out, model, (2, 4, 4, 3), state_count=0)


@pytest.mark.parametrize("use_resource", [False, True])
def test_tensorflow_1_variable(use_resource, tmp_path, out):
    def build_graph():
        total = v1.get_variable("total", initializer=2.0, use_resource=use_resource)
        tf.add(v1.placeholder(tf.float32, (2, 3), "x"), v1.assign_add(total, 1), name="y")

    cnnx.export(model_files.save_checkpoint(tmp_path, build_graph), out, outputs="y")
    total = tf.Variable(2.0)
    assert_same_stream(out, lambda x: x + total.assign_add(1), (2, 3), state_count=1)


def test_rejects_state_that_grows(out):
    history = tf.Variable(tf.zeros((1, 3)), shape=(None, 3), name="history")
    function = tf.function(lambda x: history.assign(tf.concat([history, x], 0)) * 2, [SPEC])
    with pytest.raises(cnnx.CnnxError, match="changes the shape of the variable 'history'"):
        cnnx.export(function, out)


def test_rejects_optimizer_update_of_a_weight(out):
    def train(m, x):
        tf.raw_ops.ResourceApplyGradientDescent(var=m.a.handle, alpha=0.1, delta=x)
        return m.a * x

    with pytest.raises(cnnx.CnnxError, match=r"\(ResourceApplyGradientDescent\) accesses"):
        cnnx.export(build_module(train).call, out)
