"""Generate a small random Keras network from a seed."""

import random
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tools.cases.builders import BATCH_SIZE, KERAS_VERSIONS, chain_layers, randomize_weights

_ACTIVATIONS = "relu sigmoid tanh gelu swish hard_sigmoid elu softplus softmax mish".split()  # noqa: SIM905
_POLICIES = ["float32"] * 17 + ["float64", "mixed_float16", "mixed_bfloat16"]
_RESIZE_METHODS = ("nearest", "nearest", "bilinear", "bicubic", "lanczos3")


@dataclass
class _Tensor:
    symbol: Any
    values: list[tf.Tensor]  # Eager values for a large and a small input, to validate each layer.

    @property
    def shapes(self):
        return [tuple(value.shape) for value in self.values]


class _RandomNetworkGenerator:
    """Each `draw_` method returns a function of one tensor.

    `append_layer` finds these methods with `dir()`, so their sorted order determines the network.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.library = self.choose([keras, keras, KERAS_VERSIONS["keras2"]])
        self.policy = self.choose(_POLICIES)
        self.data_format = self.choose(["channels_last"] * 4 + ["channels_first"])
        self.channel_axis = -1 if self.data_format == "channels_last" else 1
        self.is_wide = self.choose(
            [True, False, False]
        )  # Some passes need a minimum channel count.
        self.min_shape = ()
        self.description = [self.library.__name__, self.policy, self.data_format]

    def create_layer(self, name, *arguments, **options):
        self.description.append(f"{name}{arguments}{options or ''}")
        return getattr(self.library.layers, name)(*arguments, dtype=self.policy, **options)

    def create_spatial_layer(self, name, x, *arguments, **options):
        name = name.format(f"{len(x.shape) - 2}D")
        return self.create_layer(name, *arguments, data_format=self.data_format, **options)

    def choose_sizes(self, x, *choices):
        if self.choose([True, False]):
            return (self.choose(choices),) * (len(x.shape) - 2)
        return tuple(self.choose(choices) for _ in x.shape[2:])

    def choose_window(self, x):
        spacing = self.choose(["strides", "strides", "dilation_rate"])
        kernel, steps = self.choose_sizes(x, 1, 1, 2, 3, 3, 4), self.choose_sizes(x, 1, 1, 2, 2, 3)
        extents = (np.array(kernel) - 1) * (steps if spacing == "dilation_rate" else 1) + 1
        # For a dynamic size, TensorFlow does not always reject a window larger than the input.
        fits = (extents <= np.delete(self.min_shape, [0, self.channel_axis])).all()
        return {
            "kernel_size": kernel,
            spacing: steps,
            "padding": self.choose(["same", "same", "valid"]) if fits else "same",
            "use_bias": self.choose([True, False]),
            "activation": self.choose([None, None, "relu"]),
        }

    def draw_convolution(self, x):
        groups = self.choose([1, 1, 1, 2, x.shape[self.channel_axis]])
        filters = groups * self.choose([1, 2, 3, 16 if groups == 1 else 1])
        if self.is_wide:
            filters, groups = self.choose([16, 24, 32, 40, 64, 96, 20, 1, 3]), 1
        return self.create_spatial_layer(
            "Conv{}", x, filters, groups=groups, **self.choose_window(x)
        )

    def draw_depthwise_conv(self, x):
        name, *filters = self.choose([("DepthwiseConv{}",), ("SeparableConv{}", 4)])
        return self.create_spatial_layer(
            name, x, *filters, depth_multiplier=self.choose([1, 2]), **self.choose_window(x)
        )

    def draw_transposed_conv(self, x):
        padding = self.choose([None, None, 0, 1])
        filters, window = 16 if self.is_wide else 3, self.choose_window(x)
        if self.is_wide and self.choose([True, False]):
            window |= {
                "kernel_size": self.choose_sizes(x, 3, 4, 5),
                "strides": 2,
                "dilation_rate": 1,
            }
        return self.create_spatial_layer(
            "Conv{}Transpose", x, filters, output_padding=padding, **window
        )

    def draw_decoder(self, x):
        """Return upsampling and a Conv with enough channels for the Conv to be hoisted."""
        expand = self.create_spatial_layer("Conv{}", x, 96, 1, activation="relu")
        upsample, kernel = self.draw_resampling(x), self.choose([2, 3, 3, 5])
        return chain_layers(
            expand, upsample, self.create_spatial_layer("Conv{}", x, 16, kernel, padding="same")
        )

    def draw_pool(self, x):
        name = self.choose(["MaxPooling{}", "AveragePooling{}"])
        window = (
            self.choose_sizes(x, 1, 2, 2, 3, 5),
            self.choose_sizes(x, 1, 2, 2, 3),
            self.choose(["same", "valid"]),
        )
        return self.create_spatial_layer(name, x, *window)

    def draw_global_pool(self, x):
        name = self.choose(["GlobalAveragePooling{}", "GlobalMaxPooling{}"])
        return self.create_spatial_layer(name, x, keepdims=self.choose([True, False]))

    def draw_border(self, x):
        widths = [(self.choose([0, 1, 2]), self.choose([0, 1])) for _ in x.shape[2:]]
        name = self.choose(["ZeroPadding{}", "ZeroPadding{}", "Cropping{}"])
        if len(widths) == 1:
            return self.create_layer(name.format("1D"), widths[0])
        return self.create_spatial_layer(name, x, widths)

    def draw_resampling(self, x):
        if len(x.shape) == 3:
            return self.create_layer("UpSampling1D", self.choose([2, 3]))
        if len(x.shape) == 5:
            return self.create_spatial_layer("UpSampling3D", x, self.choose_sizes(x, 1, 2))
        method = self.choose(_RESIZE_METHODS)
        if self.choose([True, False, False]):
            return self.create_layer("Resizing", *self.choose_sizes(x, 3, 6, 7, 10), method)
        return self.create_spatial_layer(
            "UpSampling2D", x, self.choose_sizes(x, 1, 2, 2, 3), interpolation=method
        )

    def draw_norm(self, x):
        axis = self.choose([self.channel_axis] * 4 + [1, -2, -1])
        name = self.choose(
            ["BatchNormalization"] * 4 + ["LayerNormalization", "GroupNormalization"]
        )
        options = {
            "scale": self.choose([True, True, False]),
            "center": self.choose([True, True, False]),
        }
        if name == "GroupNormalization":
            options["groups"] = self.choose([1, 2])
        return self.create_layer(name, axis=axis, epsilon=0.05, **options)

    def draw_activation(self, x):
        choices = [("Activation", name) for name in (*_ACTIVATIONS, "relu6", "hard_swish")]
        choices += [
            ("ReLU",),
            ("ReLU", 6.0),
            ("ReLU", 1.5, 0.1),
            ("LeakyReLU", 0.1),
            ("Dropout", 0.5),
        ]
        if self.choose([True] + [False] * 8):
            shared = [
                axis for axis in range(1, len(x.shape)) if axis != self.channel_axis % len(x.shape)
            ]
            return self.create_layer("PReLU", shared_axes=shared)
        return self.create_layer(*self.choose(choices))

    def draw_arithmetic(self, x):
        """Return an elementwise op with a constant that varies along a random subset of axes."""
        shape = [n if n and self.random.random() < 0.4 else 1 for n in x.shape[1:]]
        shape = shape[self.random.randint(0, len(shape)) :]
        constant = np.random.uniform(0.5, 2, shape) * self.choose([1, 1, -1])
        name = self.choose(["add", "subtract", "multiply", "divide", "maximum", "minimum"])
        self.description.append(f"{name}{shape}")
        function = getattr(tf.math, name)
        return self.create_layer("Lambda", lambda v: function(v, tf.cast(constant, v.dtype)))

    def draw_rearrangement(self, x):
        order = self.random.sample(range(1, len(x.shape)), len(x.shape) - 1)
        return self.choose(
            [
                lambda: self.create_layer("Permute", order),
                lambda: self.create_layer("Flatten", data_format=self.data_format),
                lambda: self.create_layer("Reshape", (-1, x.shape[-1])),
                lambda: self.create_layer("Reshape", (*(n or -1 for n in x.shape[1:]), 1)),
            ]
        )()

    def draw_function(self, x):
        axis = self.random.randrange(1, len(x.shape))
        leading_slices = (slice(None),) * axis
        name, function = self.choose(
            list(
                {
                    "reverse": lambda v: v[(*leading_slices, slice(None, None, -1))],
                    "strided_slice": lambda v: v[(*leading_slices, slice(1, None, 2))],
                    "last": lambda v: v[(*leading_slices, -1)],
                    "expand": lambda v: tf.expand_dims(v, axis),
                    "mean": lambda v: tf.reduce_mean(v, axis),
                    "subtract_max": lambda v: v - tf.reduce_max(v, axis, keepdims=True) / 2,
                    "split_multiply": lambda v: tf.multiply(*tf.split(v, 2, axis)),
                    "gather": lambda v: tf.gather(v, [1, 0, 1], axis=axis),
                    "mirror": lambda v: tf.pad(
                        v,
                        [[i == axis, 0] * np.ones(2, int) for i in range(len(v.shape))],
                        "REFLECT",
                    ),
                    "shuffle": lambda v: tf.nn.depth_to_space(v, 2),
                    "softmax": lambda v: tf.nn.softmax(v, axis),
                    "divide_by_size": lambda v: v / tf.cast(tf.shape(v)[axis], v.dtype),
                }.items()
            )
        )
        self.description.append(f"{name}({axis})")
        return self.create_layer("Lambda", function)

    def draw_dense(self, x):
        return self.create_layer(
            "Dense", self.choose([1, 4, 5]), use_bias=self.choose([True, True, False])
        )

    def draw_recurrent(self, x):
        options = {
            name: self.choose([True, False]) for name in ("return_sequences", "go_backwards")
        }
        layer = self.create_layer(self.choose(["GRU", "LSTM", "SimpleRNN"]), 3, **options)
        if self.choose([True, False]):
            return self.create_layer("Bidirectional", layer, self.choose(["concat", "sum"]))
        return layer

    def draw_gate(self, x):
        """Return a squeeze-and-excitation block."""
        is_flat, width = self.choose([True, False]), x.shape[self.channel_axis]
        squeeze = self.create_spatial_layer("GlobalAveragePooling{}", x, keepdims=not is_flat)
        if is_flat or self.choose([True, False]):
            gate = chain_layers(
                squeeze, *(self.create_layer("Dense", n, "tanh") for n in (4, width))
            )
        else:
            gate = chain_layers(
                squeeze, self.create_spatial_layer("Conv{}", x, width, 1, activation="sigmoid")
            )
        merge = self.create_layer(self.choose(["Multiply", "Multiply", "Add"]))
        return lambda v: merge([v, gate(v)])

    def append_layer(self, tensors):
        """Apply a random layer to the last of `tensors`, or sometimes to an earlier tensor."""
        index = self.choose([len(tensors) - 1] * 5 + [self.random.randrange(len(tensors))])
        x = tensors[index]
        self.min_shape = x.shapes[1]
        self.description.append(f"\n{len(tensors)} = from {index}:")
        kinds = [name for name in dir(self) if name.startswith("draw_")]
        kinds += ["draw_convolution", "draw_norm", "draw_activation", "merge"] * 3
        kinds += (
            ["draw_convolution", "draw_resampling", "draw_pool", "draw_transposed_conv"]
            * 4
            * self.is_wide
        )
        kind = self.choose(kinds)
        if kind != "merge":
            apply = getattr(self, kind)(x.symbol)
            return _Tensor(apply(x.symbol), [apply(value) for value in x.values])
        other = self.choose(
            [i for i, t in enumerate(tensors) if t.shapes[0][2:-1] == x.shapes[0][2:-1]]
        )
        self.description.append(f"and {other}:")
        name = self.choose(["Add", "Add", "Multiply", "Maximum", "Average", "Concatenate"])
        merge = self.create_layer(name, *([self.channel_axis] if name == "Concatenate" else []))
        symbol = merge([x.symbol, tensors[other].symbol])
        return _Tensor(
            symbol,
            [merge(list(pair)) for pair in zip(x.values, tensors[other].values, strict=True)],
        )

    def create_input(self):
        rank = self.choose([1, 2, 2, 2, 3])
        sizes = [self.random.randint(4, 7 if rank == 3 else 12) for _ in range(rank)]
        if self.is_wide and rank == 2 and self.choose([True, False, False]):
            sizes = [self.choose([64, 64, 65, 70]) for _ in sizes]
        is_dynamic = self.random.random() < 0.4
        declared = [None if is_dynamic and self.random.random() < 0.8 else n for n in sizes]
        channel_index, channels = (
            rank if self.channel_axis == -1 else 0,
            self.choose([1, 2, 3, 4, 4, 16]),
        )
        sizes.insert(channel_index, channels)
        declared.insert(channel_index, channels)
        self.description.append(f"shape {declared}, input {sizes}")
        array = np.random.normal(size=(BATCH_SIZE, *sizes)).astype("float32")
        small = array[(slice(1), *(slice(None if n else -1) for n in declared))]
        return _Tensor(
            self.library.Input(declared, name="x"), [tf.constant(array), tf.constant(small)]
        )


def _is_usable(tensor):
    """Check the rank and size, and that Keras's inferred shape, sometimes wrong, is correct."""
    return all(
        2 <= len(shape) <= 5
        and 0 < np.prod(shape) < 1_000_000
        and tf.TensorShape(tensor.symbol.shape).is_compatible_with(shape)
        for shape in tensor.shapes
    )


def draw_network(seed):
    """Return the model for `seed`, its input arrays, and a description of its layers."""
    for library in KERAS_VERSIONS.values():
        library.backend.clear_session(**({"free_memory": False} if library is keras else {}))
        library.utils.set_random_seed(seed)
    generator = _RandomNetworkGenerator(seed)
    tensors, layer_count = [generator.create_input()], generator.random.randint(3, 12)
    while len(tensors) <= layer_count:
        description_length = len(generator.description)
        try:
            tensor = generator.append_layer(tensors)
        except Exception:  # Keras or TensorFlow rejects this layer on this tensor.
            tensor = None
        if tensor is not None and _is_usable(tensor):
            tensors.append(tensor)
        else:
            del generator.description[description_length:]
    extra = generator.random.sample(tensors[1:-1], generator.choose([0, 1, 2]))
    outputs = {f"y{i}": t.symbol for i, t in enumerate([tensors[-1], *extra])}
    model = generator.library.Model(tensors[0].symbol, outputs)
    randomize_weights(model)
    return model, [tensors[0].values[0].numpy()], " ".join(generator.description)
