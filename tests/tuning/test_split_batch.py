import numpy as np
import pytest

from cnnx import Session
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.finalize_names import finalize_model
from cnnx.tuning.rewrites.split_batch import insert_batch_loop
from tests.passes.networks import NetworkBuilder, assert_equal_in_float64, count_ops


def build_network(seed):
    """Build large activations, one with a distant second consumer, followed by small ones."""
    net = NetworkBuilder(seed, 3, *np.random.default_rng(seed).integers(9, 14, 2).tolist())
    op = net.op
    large = op.Relu(net.add_conv(net.x, 8, 3))
    scale = op.Sigmoid(net.add_conv(op.GlobalAveragePool(large), 8, 1))
    x = op.Relu(net.add_conv(op.Mul(large, scale), 2, 3, strides=[3, 3]))
    pooled = op.Add(op.GlobalAveragePool(net.add_conv(x, 8, 1)), op.GlobalMaxPool(large))
    return net, net.build_model(op.Flatten(pooled), *[large] * (seed % 2))


@pytest.mark.parametrize("seed", range(8))
def test_preserves_outputs_for_any_batch_size(seed):
    net, model = build_network(seed)
    looped = insert_batch_loop(model, chunk_size=net.choose_option(1, 2, 3), min_element_count=500)
    assert count_ops(looped)["Loop"] == 1
    for batch in (1, 2, 3, 7):
        assert_equal_in_float64(model, looped, net.draw_feeds(batch))


def test_small_layers_run_outside_loop():
    net = NetworkBuilder(0, 3, 16, 16)
    x = net.op.Relu(net.add_conv(net.op.Relu(net.add_conv(net.x, 8, 3)), 4, 3, strides=[4, 4]))
    looped = insert_batch_loop(
        net.build_model(net.add_conv(x, 4, 1)), chunk_size=2, min_element_count=1000
    )
    assert (count_ops(looped)["Conv"], count_ops(looped)["Relu"]) == (1, 0)


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_loop_runs_on_onnxruntime(batch):
    net = NetworkBuilder(0, 3, 8, 8)
    model = net.build_model(net.op.Tanh(net.op.Mul(net.x, 2)))
    looped = insert_batch_loop(model, chunk_size=2, min_element_count=10)
    finalize_model(looped, ["y"], {})
    feeds = net.draw_feeds(batch)
    actual = Session(serialize_model(looped)).run(feeds)["y"]
    np.testing.assert_allclose(actual, np.tanh(2 * feeds["x"]), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "mix",
    [
        lambda op, x: op.Softmax(x, axis=0),
        lambda op, x: op.Softmax(x, axis=-4),
        lambda op, x: op.Sub(x, op.ReduceMean(x, [0])),
        lambda op, x: op.Slice(x, [-1], [-99], [0], [-1]),
    ],
)
def test_excludes_cross_sample_ops_from_loop(mix):
    net = NetworkBuilder(0, 3, 8, 8)
    model = net.build_model(net.add_conv(mix(net.op, net.add_conv(net.x, 4, 3)), 4, 3))
    assert_equal_in_float64(
        model, insert_batch_loop(model, chunk_size=2, min_element_count=10), net.draw_feeds(5)
    )


def test_skips_model_with_small_activations():
    assert insert_batch_loop(build_network(0)[1], chunk_size=2, min_element_count=10_000) is None
