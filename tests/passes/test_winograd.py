"""Winograd Convs match direct Convs for any padding, stride and batch size."""

import numpy as np
import pytest

from cnnx.passes.finalize_names import finalize_model
from cnnx.passes.matchers.conv import Conv
from cnnx.passes.winograd.single_axis import Winograd1D, select_1d_candidates
from cnnx.passes.winograd.tiling import (
    MAX_ROUNDING_ERROR,
    ConvGeometry,
    WinogradND,
    select_nd_candidates,
)
from cnnx.passes.winograd.transforms import MAX_PRODUCT_COUNT, compute_transforms
from cnnx.tuning.autotuner import count_weight_bytes
from cnnx.tuning.rewrites.apply_winograd import apply_winograd
from tests.passes.networks import (
    NetworkBuilder,
    assert_equal_in_float64,
    count_dynamic_ops,
    count_ops,
    count_runtime_ops,
)

# The kernel transforms are stored in float32.
TOLERANCE = 3e-5


@pytest.mark.parametrize("products", range(1, MAX_PRODUCT_COUNT + 1))
def test_transforms_compute_correlation_and_are_exact_in_float32(products):
    rng = np.random.default_rng(products)
    for taps in range(1, products + 1):
        a, g, b = compute_transforms((products + 1 - taps,), (taps,))
        x, w = rng.normal(size=products), rng.normal(size=taps)
        np.testing.assert_allclose(a @ ((g @ w) * (b @ x)), np.correlate(x, w), atol=1e-9)
        assert (a.astype("float32") == a).all()
        assert (b.astype("float32") == b).all()


def get_geometries(model):
    return [ConvGeometry.from_conv(conv) for conv in map(Conv.from_node, model.graph) if conv]


def apply_nd_winograd(model, tile_size, is_separable=False):
    return apply_winograd(
        model, {g: WinogradND(g, tile_size, is_separable) for g in get_geometries(model)}
    )


def is_non_identity(conv):
    return conv.weights.size != conv.group or conv.bias is not None or (conv.weights != 1).any()


def add_random_conv(net, x):
    rank = len(x.shape) - 2
    kernel = net.rng.integers(1, 5, rank).tolist()
    spacing = {net.choose_option("strides", "dilations"): net.rng.integers(1, 3, rank)}
    pads = [size - 1 for size in kernel] + [net.rng.integers(size - 1, size + 1) for size in kernel]
    return net.add_conv(x, int(net.rng.integers(1, 6)), kernel, pads=pads, **spacing)


@pytest.mark.parametrize("seed", range(60))
def test_preserves_outputs_of_random_networks(seed):
    rng = np.random.default_rng(seed)
    net = NetworkBuilder(
        seed, 3, *rng.integers(5, 12, seed % 3 + 1 if seed % 10 == 2 else seed % 2 + 1).tolist()
    )
    x, outputs = net.x, []
    for _ in range(3):
        x = add_random_conv(net, x)
        if net.choose_option(True, False):
            outputs.append(x)
        x = net.choose_option(net.op.Relu, net.op.Sigmoid, lambda y: net.op.Clip(y, 0.5, 6))(x)
        if min(x.shape[2:]) > 3 and len(x.shape) < 5 and net.choose_option(True, False):
            kernel_shape = [2] * (len(x.shape) - 2)
            x = net.op.MaxPool(
                x, kernel_shape=kernel_shape, strides=net.choose_option(kernel_shape, None)
            )
    baseline = net.build_model(*outputs, x)
    model = apply_nd_winograd(
        baseline, tile_size=seed % 3 + 1, is_separable=net.choose_option(True, False)
    )
    assert not any(is_non_identity(conv) for conv in map(Conv.from_node, model.graph) if conv)
    assert_equal_in_float64(baseline, model, net.draw_feeds(batch_size=seed % 3 + 1), TOLERANCE)


@pytest.mark.parametrize("seed", range(12))
def test_residual_blocks_keep_flattened_layout(seed):
    net = NetworkBuilder(seed, 24, 7, 5)
    x = net.add_conv(net.x, 24, 3)
    for _ in range(2):
        branches = [
            net.add_conv(net.op.Relu(net.add_conv(x, 24, 3)), 24, net.choose_option(1, 3)),
            x,
        ]
        x = net.op.Relu(net.op.Add(*branches[:: net.choose_option(1, -1)]))
    baseline = net.build_model(x)
    model = apply_nd_winograd(baseline, tile_size=seed % 4 + 1)
    assert count_dynamic_ops(model)["Transpose"] == 2
    assert_equal_in_float64(baseline, model, net.draw_feeds(), TOLERANCE)


@pytest.mark.parametrize("seed", range(60))
def test_1d_winograd_preserves_outputs_when_mixed_with_nd(seed):
    rng = np.random.default_rng(seed)
    net = NetworkBuilder(
        seed, 3, *rng.integers(5, 17, 3 if seed % 10 == 2 else seed % 2 + 1).tolist()
    )
    x, outputs, plan = net.x, [], {}
    for index in range(3):
        rank = len(x.shape) - 2
        axis, kernel = rng.integers(rank), rng.integers(2, 6, rank)
        spacing = np.where(np.arange(rank) == axis, 1, rng.integers(1, 3, rank))
        pads = [*(rng.integers(kernel) + (index > 0) * kernel // 2), *kernel - 1]
        y = net.add_conv(
            x, 3, kernel.tolist(), pads=pads, **{net.choose_option("strides", "dilations"): spacing}
        )
        g = ConvGeometry.from_conv(Conv.from_node(y.producer()))
        winograd_1d = Winograd1D(
            g, axis, int(rng.integers(2, MAX_PRODUCT_COUNT - kernel[axis] + 2))
        )
        plan[g] = net.choose_option(winograd_1d, WinogradND(g, 2)) if index else winograd_1d
        outputs += [y] * net.choose_option(0, 1)
        x = net.choose_option(net.op.Relu, net.op.Sigmoid, lambda y: net.op.Concat(y, y, axis=1))(y)
    baseline = net.build_model(*outputs, x)
    model = apply_winograd(baseline, plan)
    assert count_ops(model)["MatMul"] >= 3
    assert_equal_in_float64(baseline, model, net.draw_feeds(batch_size=seed % 3 + 1), TOLERANCE)


@pytest.mark.parametrize("algorithm", [WinogradND, lambda g, size: Winograd1D(g, 0, size)])
@pytest.mark.parametrize("join", ["Add", "Concat"])
def test_consumers_keep_nchwc_layout(algorithm, join, tmp_path):
    net = NetworkBuilder(0, 32, 12, 12)
    x = net.add_conv(net.x, 32, 1)
    y = net.add_conv(x, 32, 3)
    joined = net.op.call(join, x, y, axis=1 if join == "Concat" else None)
    baseline = net.build_model(net.add_conv(net.op.Relu(joined), 32, 1))
    geometry = ConvGeometry.from_conv(Conv.from_node(y.producer()))
    counts = count_runtime_ops(
        apply_winograd(baseline, {geometry: algorithm(geometry, 4)}), tmp_path
    )
    if not counts["ReorderInput"]:
        pytest.skip("onnxruntime has no NCHWc layout on this CPU")
    assert not counts["Transpose"]


def test_consecutive_layers_share_one_gather():
    net = NetworkBuilder(0, 4, 9, 7)
    x = net.x
    for _ in range(4):
        x = net.op.Relu(net.add_conv(x, 4, 3))
    counts = count_dynamic_ops(apply_nd_winograd(net.build_model(x), tile_size=4))
    assert (counts["Gather"], counts["Pad"], counts["Transpose"]) == (5, 1, 2)


def test_selects_only_accurate_and_profitable_candidates():
    def select_candidates(channels, kernel):
        net = NetworkBuilder(0, channels, 28, 28)
        geometry = ConvGeometry.from_conv(
            Conv.from_node(net.add_conv(net.x, channels, kernel).producer())
        )
        return select_nd_candidates(geometry) + select_1d_candidates(geometry)

    assert select_candidates(256, 3)
    assert all(
        tiling.rounding_error <= MAX_ROUNDING_ERROR
        for tiling in select_candidates(256, 3) + select_candidates(256, 5)
    )
    assert not select_candidates(8, 3)
    assert not select_candidates(256, 1)


@pytest.mark.parametrize("shape", [(64, 48), (1, 3000), (3000,)])
@pytest.mark.parametrize("is_separable", [False, True])
def test_file_stores_neither_transformed_kernels_nor_index_tables(shape, is_separable):
    net = NetworkBuilder(0, 48, *shape)
    kernel = [{1: 1, 3000: 7}.get(size, 3) for size in shape]
    x = net.add_conv(net.op.Relu(net.add_conv(net.x, 48, kernel)), 48, kernel)
    baseline = net.build_model(x)
    plan = {g: WinogradND(g, 4, is_separable) for g in get_geometries(baseline)}
    model = apply_winograd(baseline, plan)
    assert_equal_in_float64(baseline, model, net.draw_feeds(1), TOLERANCE)
    finalize_model(model, ["y"], {})
    assert count_weight_bytes(model) < 1.1 * count_weight_bytes(baseline)
