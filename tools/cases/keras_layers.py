"""Small Keras 3 models that cover the common layers and their options."""

import keras
import numpy as np
from keras import layers as L

from tools.cases.builders import (
    IMAGE_SHAPE,
    SEQUENCE_SHAPE,
    VECTOR_SHAPE,
    VOLUME_SHAPE,
    ExportCaseTable,
    build_keras_case,
    chain_layers,
    draw_normal,
    draw_pixels,
    draw_tokens,
)

CASES = ExportCaseTable()

# Convolutions
CASES.add_layers(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    conv1d_same_even_stride=lambda: L.Conv1D(5, 4, 2, "same"),
    conv1d_causal_dilated=lambda: L.Conv1D(5, 3, padding="causal", dilation_rate=2),
    depthwise1d=lambda: L.DepthwiseConv1D(3, 2, "same", depth_multiplier=2),
    separable1d_dilated=lambda: L.SeparableConv1D(5, 3, padding="same", dilation_rate=2),
    transpose1d=lambda: L.Conv1DTranspose(3, 3, 2, "same"),
)
CASES.add_layers(
    lambda: draw_normal(*IMAGE_SHAPE),
    conv2d_valid=lambda: L.Conv2D(5, 3, activation="relu"),
    conv2d_same_even_stride=lambda: L.Conv2D(5, (4, 2), (2, 3), "same"),
    conv2d_dilated=lambda: L.Conv2D(5, (3, 2), padding="same", dilation_rate=(2, 3)),
    conv2d_groups=lambda: L.Conv2D(6, 3, padding="same", groups=2),
    conv2d_bn_relu6=lambda: chain_layers(
        L.Conv2D(5, 3, use_bias=False), L.BatchNormalization(), L.ReLU(6.0)
    ),
    conv2d_pad_then_same=lambda: chain_layers(
        L.ZeroPadding2D(((1, 0), (2, 1))), L.Conv2D(5, 3, 2, "same")
    ),
    conv2d_add_column_ramp=lambda: chain_layers(
        L.Conv2D(8, 1, use_bias=False), lambda x: x + np.arange(8, dtype="float32")[:, None]
    ),
    depthwise2d_multiplier_bn=lambda: chain_layers(
        L.DepthwiseConv2D(3, 2, "same", 2), L.BatchNormalization()
    ),
    depthwise2d_dilated=lambda: L.DepthwiseConv2D(3, padding="same", dilation_rate=2),
    separable2d=lambda: L.SeparableConv2D(5, 3, 2, "same", depth_multiplier=2),
    transpose2d_same=lambda: L.Conv2DTranspose(3, 3, 2, "same"),
    transpose2d_stride_over_kernel=lambda: L.Conv2DTranspose(3, 2, 3),
    transpose2d_output_padding=lambda: L.Conv2DTranspose(3, 3, 2, output_padding=1),
    transpose2d_same_output_padding=lambda: L.Conv2DTranspose(3, 3, 2, "same", output_padding=0),
    transpose2d_dilated=lambda: L.Conv2DTranspose(3, 3, padding="same", dilation_rate=2),
    conv2d_channels_first=lambda: L.Conv2D(5, 3, padding="same", data_format="channels_first"),
    depthwise2d_channels_first=lambda: L.DepthwiseConv2D(3, data_format="channels_first"),
    transpose2d_channels_first=lambda: L.Conv2DTranspose(
        3, 3, 2, "same", data_format="channels_first"
    ),
)
CASES.add_layers(
    lambda: draw_normal(*VOLUME_SHAPE),
    conv3d_same_stride=lambda: L.Conv3D(3, (3, 2, 3), 2, "same"),
    conv3d_dilated=lambda: L.Conv3D(3, 2, padding="same", dilation_rate=2),
    transpose3d=lambda: L.Conv3DTranspose(2, 3, 2, "same"),
)

# Pooling
CASES.add_layers(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    maxpool1d_same=lambda: L.MaxPooling1D(2, padding="same"),
    avgpool1d_same=lambda: L.AveragePooling1D(4, 2, "same"),
    global_max1d=lambda: L.GlobalMaxPooling1D(),
    adaptive_avg1d=lambda: L.AdaptiveAveragePooling1D(4),
)
CASES.add_layers(
    lambda: draw_normal(*IMAGE_SHAPE),
    maxpool2d_same=lambda: L.MaxPooling2D(3, 2, "same"),
    maxpool2d_stride_over_pool=lambda: L.MaxPooling2D(1, 4, "same"),
    maxpool2d_after_zero_pad=lambda: chain_layers(L.ZeroPadding2D(1), L.MaxPooling2D(3, 2)),
    maxpool2d_channels_first=lambda: L.MaxPooling2D(2, data_format="channels_first"),
    avgpool2d_same=lambda: L.AveragePooling2D((2, 3), 2, "same"),
    global_avg2d=lambda: L.GlobalAveragePooling2D(),
    global_max2d_keepdims=lambda: L.GlobalMaxPooling2D(keepdims=True),
    adaptive_avg2d=lambda: L.AdaptiveAveragePooling2D((4, 3)),
    adaptive_max2d=lambda: L.AdaptiveMaxPooling2D((4, 3)),
)
CASES.add_layers(
    lambda: draw_normal(*VOLUME_SHAPE),
    maxpool3d_same=lambda: L.MaxPooling3D(2, padding="same"),
    avgpool3d_same=lambda: L.AveragePooling3D(3, 2, "same"),
    global_avg3d_keepdims=lambda: L.GlobalAveragePooling3D(keepdims=True),
)

# Padding, cropping, resampling and preprocessing
CASES.add_layers(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    pad_crop_up1d=lambda: chain_layers(
        L.ZeroPadding1D((1, 2)), L.Cropping1D((2, 0)), L.UpSampling1D(3)
    ),
)
CASES.add_layers(
    lambda: draw_normal(*VOLUME_SHAPE),
    pad_crop_up3d=lambda: chain_layers(
        L.ZeroPadding3D(1), L.Cropping3D(2), L.UpSampling3D((1, 2, 3))
    ),
)
for mode in ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5"):
    CASES.add_layers(
        lambda: draw_normal(*IMAGE_SHAPE),
        **{f"upsample2d_{mode}": lambda m=mode: L.UpSampling2D((2, 3), interpolation=m)},
    )
for mode in ("nearest", "bilinear", "bicubic"):
    CASES.add_layers(
        lambda: draw_pixels(9, 8, 3),
        **{f"resizing_{mode}": lambda m=mode: L.Resizing(6, 13, interpolation=m)},
    )
CASES.add_layers(
    lambda: draw_pixels(9, 8, 3),
    cropping2d=lambda: L.Cropping2D(((1, 0), (2, 1))),
    resizing_antialias=lambda: L.Resizing(4, 3, antialias=True),
    resizing_crop_to_aspect=lambda: L.Resizing(4, 7, crop_to_aspect_ratio=True),
    resizing_pad_to_aspect=lambda: L.Resizing(4, 7, pad_to_aspect_ratio=True),
    rescale_normalize=lambda: chain_layers(
        L.Rescaling(1 / 255, -0.1), L.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3])
    ),
    center_crop=lambda: L.CenterCrop(4, 5),
    center_crop_larger=lambda: L.CenterCrop(12, 10),
    auto_contrast=lambda: L.AutoContrast(),
    random_geometry=lambda: chain_layers(
        L.RandomFlip(),
        L.RandomRotation(0.2),
        L.RandomZoom(0.2),
        L.RandomTranslation(0.2, 0.2),
        L.RandomShear(0.2),
    ),
    random_flip=lambda: L.RandomFlip(),
    random_policies=lambda: chain_layers(
        L.RandAugment(), L.RandomErasing(), L.RandomGaussianBlur(), L.MixUp(), L.CutMix()
    ),
)
CASES.add_layers(lambda: draw_pixels(11, 11, 3), resizing_11_to_13=lambda: L.Resizing(13, 13))


# Normalization and dropout
CASES.add_layers(
    lambda: draw_normal(*IMAGE_SHAPE),
    batchnorm_axis1=lambda: L.BatchNormalization(axis=1),
    batchnorm_no_affine=lambda: L.BatchNormalization(center=False, scale=False),
    layernorm=lambda: L.LayerNormalization(),
    layernorm_multi_axis=lambda: L.LayerNormalization(axis=[1, 2]),
    groupnorm=lambda: L.GroupNormalization(2),
    rmsnorm=lambda: L.RMSNormalization(),
    unitnorm=lambda: L.UnitNormalization(),
    spectralnorm=lambda: L.SpectralNormalization(L.Conv2D(3, 3)),
    dropouts=lambda: chain_layers(
        L.Dropout(0.5),
        L.SpatialDropout2D(0.5),
        L.GaussianDropout(0.5),
        L.GaussianNoise(1.0),
        L.AlphaDropout(0.5),
    ),
)

# Activations
_ACTIVATIONS = """celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu log_sigmoid log_softmax mish relu6 selu sigmoid silu soft_shrink softmax softplus
    softsign sparse_plus sparse_sigmoid sparsemax squareplus tanh tanh_shrink"""
for fn in _ACTIVATIONS.split():
    CASES.add_layers(
        lambda: 4 * draw_normal(*IMAGE_SHAPE), **{f"act_{fn}": lambda fn=fn: L.Activation(fn)}
    )
CASES.add_layers(
    lambda: 4 * draw_normal(*IMAGE_SHAPE),
    act_gelu_tanh=lambda: lambda x: keras.activations.gelu(x, approximate=True),
    act_threshold=lambda: lambda x: keras.activations.threshold(x, 0.5, -1.0),
    relu_layer_options=lambda: L.ReLU(max_value=3.0, negative_slope=0.1, threshold=0.5),
    elu_leaky_layers=lambda: chain_layers(L.ELU(0.7), L.LeakyReLU(0.1)),
    prelu_shared=lambda: chain_layers(L.Conv2D(4, 1), L.PReLU(shared_axes=[1, 2])),
    softmax_multi_axis=lambda: L.Softmax(axis=[1, 2]),
)
CASES.add_layers(
    lambda: 100 * draw_normal(*VECTOR_SHAPE),
    act_log_softmax_large=lambda: L.Activation("log_softmax"),
)

# Reshaping, dense and embedding
CASES.add_layers(
    lambda: draw_normal(*IMAGE_SHAPE),
    conv_flatten_dense=lambda: chain_layers(L.Conv2D(3, 3), L.Flatten(), L.Dense(4, "softmax")),
    permute_reshape=lambda: chain_layers(L.Conv2D(4, 1), L.Permute((2, 3, 1)), L.Reshape((-1, 6))),
    einsum_dense=lambda: L.EinsumDense("...c,cde->...de", (2, 3), bias_axes="de"),
)
CASES.add_layers(
    lambda: draw_normal(*VECTOR_SHAPE),
    repeat_vector_dense=lambda: chain_layers(L.RepeatVector(3), L.Dense(2)),
)
CASES.add_layers(
    draw_tokens,
    embedding_masked_pool=lambda: chain_layers(
        L.Embedding(10, 4, mask_zero=True), L.GlobalAveragePooling1D()
    ),
    embedding_masked_lstm=lambda: chain_layers(L.Embedding(10, 4, mask_zero=True), L.LSTM(3)),
)

# Recurrent layers
CASES.add_layers(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    simple_rnn=lambda: L.SimpleRNN(3, return_sequences=True),
    gru=lambda: L.GRU(3),
    lstm_states=lambda: L.LSTM(3, return_sequences=True, return_state=True),
    lstm_unrolled=lambda: L.LSTM(3, unroll=True),
    lstm_other_activations=lambda: L.LSTM(
        3, activation="relu", recurrent_activation="hard_sigmoid"
    ),
    bidirectional_lstm=lambda: L.Bidirectional(L.LSTM(3, return_sequences=True)),
)
CASES.add_layers(
    lambda: draw_normal(*VOLUME_SHAPE),
    conv_lstm2d=lambda: L.ConvLSTM2D(2, 3, padding="same"),
    time_distributed_conv=lambda: L.TimeDistributed(L.Conv2D(2, 3)),
)

# Merging and attention: each layer receives a list of two tensors
for name, factory in {
    "merge_arithmetic": lambda: (
        lambda xs: [
            m()(xs) for m in (L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum)
        ]
    ),
    "merge_concatenate": lambda: L.Concatenate(axis=1),
    "merge_dot_cosine": lambda: L.Dot(axes=2, normalize=True),
    "attention": lambda: L.Attention(use_scale=True),
    "attention_additive": lambda: L.AdditiveAttention(),
    "attention_multi_head": lambda: lambda xs: L.MultiHeadAttention(2, 3)(*xs),
    "attention_multi_head_causal": lambda: (
        lambda xs: L.MultiHeadAttention(2, 3)(*xs, use_causal_mask=True)
    ),
    "attention_grouped_query": lambda: lambda xs: L.GroupQueryAttention(3, 4, 2)(*xs),
}.items():
    CASES.add(
        name,
        lambda factory=factory: build_keras_case(
            lambda *xs: factory()(list(xs)),
            draw_normal(*SEQUENCE_SHAPE),
            draw_normal(*SEQUENCE_SHAPE),
        ),
    )

# Dynamic dimensions
CASES.add_layers(
    lambda: draw_normal(9, 8, 3),
    shape=(None, None, 3),
    dynamic_conv_pool=lambda: chain_layers(
        L.Conv2D(4, 3, 2, "same"), L.AveragePooling2D(2, padding="same"), L.GlobalMaxPooling2D()
    ),
    dynamic_conv_stride_over_kernel=lambda: L.Conv2D(4, 1, 4, "same"),
    dynamic_conv_dilated=lambda: L.Conv2D(4, 3, padding="same", dilation_rate=2),
    dynamic_transpose_same=lambda: L.Conv2DTranspose(4, 3, 2, "same"),
    dynamic_transpose_valid=lambda: L.Conv2DTranspose(4, 3, 2),
    dynamic_transpose_output_padding=lambda: L.Conv2DTranspose(4, 3, 2, output_padding=1),
    dynamic_upsample=lambda: chain_layers(
        L.UpSampling2D(), L.UpSampling2D(interpolation="bilinear")
    ),
    dynamic_groupnorm=lambda: chain_layers(L.Conv2D(4, 1), L.GroupNormalization(2)),
)
CASES.add_layers(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    shape=(None, 4),
    dynamic_causal_lstm=lambda: chain_layers(
        L.Conv1D(4, 2, padding="causal", dilation_rate=2), L.LSTM(3)
    ),
)

# Dtypes
CASES.add_layers(
    lambda: draw_pixels(9, 8, 3, dtype="uint8"),
    uint8_rescale_conv=lambda: chain_layers(L.Rescaling(1 / 255), L.Conv2D(4, 3)),
)
CASES.add_layers(
    lambda: draw_normal(*IMAGE_SHAPE),
    mixed_float16_conv_only=lambda: L.Conv2D(4, 3, dtype="mixed_float16"),
)
for policy in ("mixed_float16", "mixed_bfloat16", "float64"):
    CASES.add_layers(
        lambda: draw_normal(*IMAGE_SHAPE),
        **{
            f"policy_{policy}": lambda p=policy: chain_layers(
                L.Conv2D(4, 3, dtype=p),
                L.BatchNormalization(dtype=p),
                L.ReLU(dtype=p),
                L.GlobalAveragePooling2D(dtype=p),
                L.Dense(3, dtype=p),
                L.Softmax(dtype="float32"),
            )
        },
    )


# Model structure
@CASES.register_case
def build_io_lists():
    image, meta = keras.Input(IMAGE_SHAPE, name="image"), keras.Input(VECTOR_SHAPE, name="meta")
    x = L.Concatenate()([L.GlobalAveragePooling2D()(image), meta])
    outputs = [L.Dense(2, name="score")(x), L.Dense(2, name="box")(x)]
    return keras.Model([image, meta], outputs), [
        draw_normal(*IMAGE_SHAPE),
        draw_normal(*VECTOR_SHAPE),
    ]


@CASES.register_case
def build_io_dicts():
    """Use dictionary keys in non-alphabetical order. The input arrays are in sorted key order."""
    right, left = keras.Input(VECTOR_SHAPE, name="right"), keras.Input(VECTOR_SHAPE, name="left")
    x = L.Subtract()([right, left])
    outputs = {"score": L.Dense(2)(x), "box": L.Dense(2)(x)}
    return keras.Model({"right": right, "left": left}, outputs), [
        draw_normal(*VECTOR_SHAPE),
        draw_normal(*VECTOR_SHAPE),
    ]


@CASES.register_case
def build_nested_shared_tower():
    tower = keras.Sequential([L.Conv2D(3, 3), L.BatchNormalization(), L.GlobalAveragePooling2D()])
    return build_keras_case(
        lambda a, b: tower(a) - tower(b), draw_normal(*IMAGE_SHAPE), draw_normal(*IMAGE_SHAPE)
    )


@CASES.register_case
def build_sequential_without_input():
    model, x = (
        keras.Sequential([L.Conv2D(3, 3), L.Flatten(), L.Dense(2)]),
        draw_normal(*IMAGE_SHAPE),
    )
    model(x)
    return model, [x]


class SqueezeExcite(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = L.Conv2D(4, 3, padding="same"), L.BatchNormalization()
        self.gate, self.drop = L.Dense(4, "sigmoid"), L.Dropout(0.5)

    def call(self, x, training=False):
        y = self.norm(self.conv(x), training=training)
        return x + self.drop(
            y * self.gate(keras.ops.mean(y, (1, 2), keepdims=True)), training=training
        )


@CASES.register_case
def build_subclassed():
    model, x = SqueezeExcite(), draw_normal(*IMAGE_SHAPE)
    model(x)
    return model, [x]


class TokenModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = L.Embedding(10, 4), L.Conv1D(2, 3)

    def call(self, ids):
        return self.conv(self.embed(ids))


@CASES.register_case
def build_subclassed_int_input():
    model, x = TokenModel(), draw_tokens()
    model(x)
    return model, [x]


# Edge cases for graph rewrites
CASES.add_layers(
    lambda: np.maximum(draw_normal(*VECTOR_SHAPE), 0),
    log_with_epsilon=lambda: lambda x: keras.ops.log(x + 1e-8),
)
CASES.add_layers(
    lambda: draw_normal(*IMAGE_SHAPE),
    batchnorm_before_padded_conv=lambda: chain_layers(
        L.BatchNormalization(), L.Conv2D(4, 3, padding="same")
    ),
    upsample_then_conv=lambda: chain_layers(L.UpSampling2D(), L.Conv2D(4, 3, padding="same")),
)
