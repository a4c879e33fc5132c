"""Tests that `hoist_slice` computes fewer time steps and preserves the selected outputs."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers

import cnnx
from cnnx.passes.rewriting import MATCH_COUNTS
from tests.passes.networks import NetworkBuilder, count_conv_macs, optimize_network


def add_causal_conv(net, x, rate, taps=3):
    return net.add_conv(x, 4, [1, taps], dilations=[1, rate], pads=[0, (taps - 1) * rate, 0, 0])


def add_tcn(net, rates):
    x = net.x
    for rate in rates:
        x = net.op.Add(x, add_causal_conv(net, net.op.Relu(add_causal_conv(net, x, rate)), rate))
    return x


@pytest.mark.parametrize("length", [1, 2, 37, 64, 101])
def test_halves_cost_of_each_tcn_block(length):
    net = NetworkBuilder(0, 4, 1, length)
    sequence = net.op.Transpose(net.op.Squeeze(add_tcn(net, [1, 2, 4, 8, 16]), [2]), perm=[0, 2, 1])
    _, model = optimize_network(net, net.op.Gather(sequence, -1, axis=1))
    macs_per_step = 4 * 4 * 3
    assert count_conv_macs(model) <= macs_per_step * (3 * length + 10)


def add_random_layer(net, x):
    taps, rate, stride = (
        net.choose_option(1, 2, 3, 5),
        net.choose_option(1, 2, 3, 4, 6),
        net.choose_option(1, 1, 2, 3),
    )
    before, after = net.rng.integers(0, (taps - 1) * rate + 3, 2)
    group = net.choose_option(1, 4) if x.shape[1] == 4 else 1
    attributes = {"dilations": [1, rate], "strides": [1, stride], "pads": [0, before, 0, after]}
    y = net.op.Tanh(net.add_conv(x, 4, [1, taps], group, **attributes))
    branch = add_causal_conv(net, y, net.choose_option(1, 2, 4), net.choose_option(1, 2))
    return net.choose_option(
        lambda: net.op.Mul(y, branch),
        lambda: net.op.Concat(y, branch, axis=1),
        lambda: net.op.Add(y, net.rng.normal(size=net.choose_option((4, 1, 1), y.shape[3]))),
        lambda: net.op.Mul(y, net.op.GlobalAveragePool(branch)),
        lambda: y,
    )()


def add_selection(net, x):
    length = x.shape[3]
    start = max(length - net.choose_option(1, 1, 2, 5, 17, 33, length // 2 + 1), 0)
    if net.choose_option(True, False):
        return net.op.Gather(x, [start - net.choose_option(0, length)], axis=3)
    end = net.choose_option(start + 1, start + 9, 10**9)
    return net.op.Slice(
        x, [start - net.choose_option(0, length)], [end], [3], [net.choose_option(1, 2, 3, 8)]
    )


def check_random_stack(seed):
    """Assert that optimization preserves the outputs, and return the `hoist_slice` match count."""
    net = NetworkBuilder(seed, 4, 1, int(np.random.default_rng(seed).integers(400, 500)))
    x, outputs = net.x, []
    for _ in range(3):
        x = add_random_layer(net, x)
        outputs += [add_selection(net, x)] * net.choose_option(0, 0, 1)
    tail = net.op.Gather(add_causal_conv(net, add_selection(net, x), 2), [-1], axis=3)
    _, model = optimize_network(net, *outputs, tail, add_selection(net, x))
    return model.meta[MATCH_COUNTS]["hoist_slice"]


@pytest.mark.parametrize("seed", range(80))
def test_preserves_random_selection_from_random_stack(seed):
    # About 30% of the stacks do not match, so check further stacks until one does.
    assert any(map(check_random_stack, range(seed, 800, 80)))


@pytest.mark.parametrize("step", [0, 100, 191, 199])
@pytest.mark.parametrize(("padding", "base"), [("same", 2), ("causal", 3), ("causal", 2)])
def test_verifies_all_tcn_layers_for_any_time_step(step, padding, base, tmp_path):
    keras.utils.set_random_seed(step)
    x = series = keras.Input((200, 8))
    for power in range(4):
        conv = layers.Conv1D(8, 3, padding=padding, dilation_rate=base**power, activation="relu")
        x = layers.Add()([x, conv(x)])
    coverage = cnnx.export(keras.Model(series, x[:, step]), tmp_path / "model.onnx").coverage
    assert coverage.checked == coverage.layers


def test_transposes_only_receptive_field():
    net = NetworkBuilder(0, 500, 16)
    x = net.op.Transpose(net.op.Unsqueeze(net.x, [1]), perm=[0, 3, 1, 2])
    _, model = optimize_network(net, net.op.Gather(add_causal_conv(net, x, 2), [-1], axis=3))
    assert [n.outputs[0].shape[3] for n in model.graph if n.op_type == "Transpose"] == [3]


def test_skips_sequence_with_full_length_consumer():
    net = NetworkBuilder(0, 4, 1, 64)
    x = add_tcn(net, [1, 2, 4])
    baseline, model = optimize_network(
        net, net.op.Gather(x, [-1], axis=3), net.op.GlobalAveragePool(x)
    )
    assert count_conv_macs(model) == count_conv_macs(baseline)


@pytest.mark.parametrize("faulty_index", range(4))
@pytest.mark.parametrize("factor", [1.001, 1.05])
def test_localizes_fault_in_each_sliced_layer(faulty_index, factor, tmp_path):
    keras.utils.set_random_seed(0)
    convs = [
        layers.Conv1D(8, 3, padding="causal", dilation_rate=2**n, name=f"c{n}") for n in range(4)
    ]
    x = series = keras.Input((50, 3))
    for conv in convs:
        x = conv(x) if x is series else layers.Add()([x, conv(x)])
    model, path = keras.Model(series, x[:, -1]), tmp_path / "model.onnx"
    coverage = cnnx.export(model, path).coverage
    assert coverage.checked == coverage.layers

    proto = onnx.load(path)
    name = [node.input[1] for node in proto.graph.node if node.op_type == "Conv"][faulty_index]
    kernel = next(tensor for tensor in proto.graph.initializer if tensor.name == name)
    kernel.raw_data = (onnx.numpy_helper.to_array(kernel) * np.float32(factor)).tobytes()
    onnx.save(proto, path)
    assert cnnx.verify(path, model).first_mismatch.layer == f"c{faulty_index}"
