"""Generate a seeded random ONNX graph, biased toward the patterns that the passes match.

The generator does not use TensorFlow, so it tests far more graphs a minute than `random_networks`.
"""

import math
import random

import numpy as np
import onnx

from cnnx.graphs.op_helpers import build_nearest_resize
from cnnx.graphs.values import get_attribute, get_dims
from tools.cases.pass_harness import add_input, create_graph, optimize_and_check_outputs

_CHANNELS = (1, 3, 4, 16, 16, 30, 32, 32, 44)
_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


class _RandomGraphGenerator:
    """Each `draw_` method returns a function `(op, x)` for an NCHW input `x` of the given `shape`.

    `append_op` finds these methods with `dir()`, so their sorted order determines the graph.
    """

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.choose = self.random.choice

    def choose_pair(self, *choices):
        first = self.choose(choices)
        return [first, self.choose([first] * 3 + [self.choose(choices)])]

    def sample_weights(self, *shape):
        return self.rng.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype("float32")

    def create_conv(self, channels, filters, kernel, **attributes):
        weights = self.sample_weights(filters, channels // attributes.get("group", 1), *kernel)
        bias = self.choose([[], [self.sample_weights(filters)]])
        return lambda op, x: op.Conv(x, weights, *bias, **attributes)

    def draw_convolution(self, shape):
        kernel, group = (
            self.choose_pair(1, 2, 3, 3),
            self.choose([1, 1, 1, shape[1], 2 - shape[1] % 2]),
        )
        filters = self.choose(_CHANNELS) if group == 1 else group * self.choose([1, 1, 2])
        spacing = {self.choose(["strides", "strides", "dilations"]): self.choose_pair(1, 1, 2, 3)}
        pads = self.choose_pair(0, 1, 1) + self.choose_pair(0, 1, 1)
        return self.create_conv(shape[1], filters, kernel, group=group, pads=pads, **spacing)

    def draw_same_size_conv(self, shape):
        filters = self.choose([shape[1], self.choose(_CHANNELS)])
        return self.create_conv(shape[1], filters, (3, 3), pads=[1] * 4)

    def draw_pointwise_conv(self, shape):
        filters = self.choose([shape[1], self.choose(_CHANNELS)])
        return self.create_conv(shape[1], filters, (1, 1), strides=self.choose_pair(1, 1, 2))

    def draw_decoder(self, shape):
        """Return nearest upsampling, an optional Concat with a skip branch, and a Conv."""
        skip_channels, order = self.choose([0, 3, 16]), self.choose([1, -1])
        skip = self.create_conv(shape[1], skip_channels, (1, 1))
        conv = self.create_conv(
            shape[1] + skip_channels, self.choose(_CHANNELS), (3, 3), pads=[1] * 4
        )

        def apply_decoder(op, x):
            parts = [x, skip(op, x)] if skip_channels else [x]
            return conv(
                op,
                op.Concat(
                    *[build_nearest_resize(op, v, [1, 1, 2, 2]) for v in parts][::order], axis=1
                ),
            )

        return apply_decoder

    def draw_norm(self, shape):
        scale, shift = self.rng.uniform(0.5, 2, (2, shape[1], 1, 1))
        return lambda op, x: op.Add(op.Mul(x, scale), shift)

    def draw_transposed_conv(self, shape):
        weights = self.sample_weights(shape[1], self.choose(_CHANNELS), *self.choose_pair(2, 3))
        strides = self.choose_pair(1, 2)
        return lambda op, x: op.ConvTranspose(x, weights, strides=strides)

    def draw_pool(self, shape):
        name = self.choose(["MaxPool", "AveragePool", "AveragePool"])
        attributes = {"kernel_shape": self.choose_pair(2, 3), "strides": self.choose_pair(1, 2, 2)}
        attributes["pads"] = self.choose_pair(0, 0, 1) + self.choose_pair(0, 0, 1)
        if name == "AveragePool":
            attributes["count_include_pad"] = self.choose([0, 1])
        return lambda op, x: op.call(name, x, **attributes)

    def draw_transition(self, shape):
        conv = self.create_conv(shape[1], self.choose(_CHANNELS), (1, 1))
        pool = self.choose([self.draw_pool, self.draw_pool, self.draw_reduction])(shape)
        return lambda op, x: pool(op, conv(op, x))

    def draw_reduction(self, shape):
        name, axes = (
            self.choose(["ReduceMean", "ReduceMax"]),
            self.choose([[2, 3], [2, 3], [1], [-1]]),
        )
        return lambda op, x: op.call(name, x, axes)

    def draw_upsampling(self, shape):
        factors = [1, 1, *self.choose_pair(2, 2, 2, 3)]
        if self.choose([True, True, False]):
            return lambda op, x: build_nearest_resize(op, x, factors)
        return lambda op, x: op.Resize(x, None, np.float32(factors), mode="linear")

    def draw_padding(self, shape):
        widths = [0, 0, *self.choose_pair(0, 1, 2), 0, 0, *self.choose_pair(0, 1)]
        mode, value = self.choose([("constant", None)] * 3 + [("constant", 0.5), ("edge", None)])
        return lambda op, x: op.Pad(x, widths, value, mode=mode)

    def draw_activation(self, shape):
        name, *limits = self.choose(
            [("Relu",)] * 4 + [("Sigmoid",), ("Tanh",), ("HardSwish",), ("Neg",), ("Clip", -1, 6)]
        )
        return lambda op, x: op.call(name, x, *limits)

    def draw_arithmetic(self, shape):
        varying = self.choose([[], [], [1], [1], [1], [3], [2], [1, 2, 3]])
        sizes = [n if axis in varying and isinstance(n, int) else 1 for axis, n in enumerate(shape)]
        constant = self.rng.uniform(0.5, 2, sizes[self.choose([0, 1]) :]) * self.choose([1, 1, -1])
        name = self.choose(["Add", "Mul", "Add", "Mul", "Sub", "Div", "Max", "Min"])
        order = 1 if name == "Div" else self.choose([1, 1, -1])
        return lambda op, x: op.call(name, *[x, constant][::order])

    def draw_gate(self, shape):
        reduced_channels = self.choose(_CHANNELS)
        reduce_conv, expand_conv = (
            self.create_conv(*n, (1, 1))
            for n in ((shape[1], reduced_channels), (reduced_channels, shape[1]))
        )
        return lambda op, x: op.Mul(
            x, op.Sigmoid(expand_conv(op, reduce_conv(op, op.ReduceMean(x, [2, 3]))))
        )

    def draw_channels_last(self, shape):
        weights, bias = self.sample_weights(16, shape[1]).T, self.sample_weights(16)
        inner = self.choose(
            [
                lambda op, x: op.Add(op.MatMul(x, weights), bias),
                lambda op, x: op.Concat(x, op.Relu(x), axis=-1),
                lambda op, x: op.Slice(x, [1], [99], [2], [2]),
                lambda op, x: op.Sub(x, op.Unsqueeze(op.ReduceMin(x, [1], keepdims=0), [1])),
                lambda op, x: op.Transpose(x, perm=[0, 2, 1, 3]),
            ]
        )
        return lambda op, x: op.Transpose(inner(op, op.Transpose(x, perm=_TO_NHWC)), perm=_TO_NCHW)

    def append_op(self, builders, tensors):
        """Append a random op. A tensor lists its value in the main graph and each static copy."""
        x = self.choose([tensors[-1]] * 6 + [self.choose(tensors)])
        kinds = [name for name in dir(self) if name.startswith("draw_")]
        kinds += ["draw_pointwise_conv", "draw_same_size_conv", "draw_activation", "merge"] * 3
        kind = self.choose([*kinds, "draw_upsampling", "draw_arithmetic", "draw_norm"])
        if kind != "merge":
            apply = getattr(self, kind)((get_dims(x[0])[0], get_dims(x[1])[1], *get_dims(x[0])[2:]))
            return list(map(apply, builders, x, strict=True))
        name = self.choose(["Add", "Add", "Mul", "Concat"])
        start, axis = (2, 1) if name == "Concat" else (1, None)
        other = self.choose(
            [t for t in tensors if _get_static_sizes(t, start) == _get_static_sizes(x, start)]
        )
        pairs = zip(*self.random.sample([x, other], 2), strict=True)
        return [op.call(name, *pair, axis=axis) for op, pair in zip(builders, pairs, strict=True)]

    def append_broadcast(self, builders, tensors):
        """Append a broadcasting op on two tensors whose sizes are equal or 1 on each axis."""
        operands = [self.choose(tensors[-2:]), self.choose(tensors)]
        pairs = list(zip(*self.random.sample(operands, 2), strict=True))
        for pair in pairs[1:]:
            np.broadcast_shapes(*map(get_dims, pair))
        name = self.choose(["Add", "Mul", "Max", "Expand", "Expand"])
        return [
            op.Expand(x, op.Shape(y)) if name == "Expand" else op.call(name, x, y)
            for op, (x, y) in zip(builders, pairs, strict=True)
        ]


def _get_static_sizes(tensor, start):
    return [get_dims(value)[start:] for value in tensor[1:]]


def _is_usable(value):
    """Require size 2 after a stride: shape inference reports 1 for some oversized windows."""
    node, shape = value.producer(), get_dims(value)
    is_strided = max(get_attribute(node, "strides", [1])) > 1
    return min(shape) > 0 and min(shape[2:]) > is_strided and math.prod(shape) < 300_000


def check_random_graph(seed):
    """Generate the graph for `seed`, check its optimization, and return the optimized model."""
    if seed % 4 == 3:
        return _check_independent_sizes(seed)
    generator = _RandomGraphGenerator(seed)
    is_stem = generator.random.random() < 0.15
    sizes = generator.choose_pair(64, 67) if is_stem else generator.choose_pair(5, 6, 8, 9)
    sizes.append(generator.choose((1, 3, 4) if is_stem else _CHANNELS))
    shapes = [["n", *sizes], [1, *sizes], [2, *sizes]]
    if generator.random.random() < 0.3:
        shapes[0][1:3], shapes[2][1:3] = ("h", "w"), (sizes[0] + 1, sizes[1] + 3)
    builders, inputs = zip(*map(create_graph, shapes), strict=True)
    tensors = [[op.Transpose(x, perm=_TO_NCHW) for op, x in zip(builders, inputs, strict=True)]]
    op_count = generator.random.randint(2, 4 if is_stem else 12)
    while len(tensors) <= op_count:
        try:
            tensor = generator.append_op(builders, tensors)
        except onnx.shape_inference.InferenceError:
            continue
        if all(map(_is_usable, tensor[1:])):
            tensors.append(tensor)
    outputs = [tensors[-1], *generator.random.sample(tensors[1:-1], generator.choose([0, 0, 1]))]
    return optimize_and_check_outputs(builders[0], [tensor[0] for tensor in outputs], shapes[1:])


def _check_independent_sizes(seed):
    """Check a graph of two inputs with independent dynamic axes, each of size 1 in some runs."""
    generator = _RandomGraphGenerator(seed)
    channel_count = generator.choose(_CHANNELS)
    x_shapes, z_shapes = [["n", "h", "w", channel_count]], [["m", "p", "q", channel_count]]
    for _ in range(4):
        sizes = [generator.choose([2, 3]), *generator.choose_pair(4, 5, 8)]
        for shapes in (x_shapes, z_shapes):
            shapes.append([*(generator.choose([1, size, size]) for size in sizes), channel_count])
    builders, x = zip(*map(create_graph, x_shapes), strict=True)
    z = map(add_input, builders, z_shapes, strict=True)
    tensors = [
        [op.Transpose(value, perm=_TO_NCHW) for op, value in zip(builders, values, strict=True)]
        for values in (x, z)
    ]
    tensor_count = generator.random.randint(4, 12)
    while len(tensors) < tensor_count:
        try:
            tensor = generator.choose(
                [generator.append_op, generator.append_op, generator.append_broadcast]
            )(builders, tensors)
        except onnx.shape_inference.InferenceError, ValueError:
            continue
        if all(map(_is_usable, tensor[1:])):
            tensors.append(tensor)
    outputs = [tensor[0] for tensor in tensors[2:] if not tensor[0].uses()]
    return optimize_and_check_outputs(builders[0], outputs, x_shapes[1:], z_shapes[1:])
