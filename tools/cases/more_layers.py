"""Cases for the remaining `keras.layers`, other ranks and dtype policies, and Keras 2 layers."""

import tempfile
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from tools.cases.builders import (
    IMAGE_SHAPE,
    SEQUENCE_SHAPE,
    VECTOR_SHAPE,
    VOCABULARY,
    VOLUME_SHAPE,
    ExportCaseTable,
    build_keras_case,
    chain_layers,
    draw_integers,
    draw_normal,
    draw_pixels,
    draw_tokens,
    draw_words,
)

CASES = ExportCaseTable()
CHANNELS_FIRST = {"data_format": "channels_first"}

CASES.add_layers(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    conv1d_groups_first=lambda: L.Conv1D(6, 2, 2, "same", groups=3, **CHANNELS_FIRST),
    transpose1d_first_padded=lambda: L.Conv1DTranspose(3, 2, 4, output_padding=3, **CHANNELS_FIRST),
    adaptive_max1d=lambda: L.AdaptiveMaxPooling1D(4),
    conv_lstm1d=lambda: chain_layers(
        L.Reshape((3, 3, 4)), L.ConvLSTM1D(2, 2, return_sequences=True)
    ),
    inactive=lambda: chain_layers(
        L.SpatialDropout1D(0.5), L.ActivityRegularization(0.1), L.Identity()
    ),
    lambda_layer=lambda: L.Lambda(lambda x: x[:, ::2] ** 2),
    stacked_cells=lambda: L.RNN([L.GRUCell(3), L.SimpleRNNCell(2)]),
    ternary_dense=lambda: L.TernaryDense(3),
    dense_lora=lambda: L.Dense(3, lora_rank=2),
    discretization=lambda: L.Discretization([-1.0, 0.0, 0.5]),
    discretization_one_hot=lambda: L.Discretization([-1.0, 0.5], output_mode="one_hot"),
    normalization_inverted=lambda: L.Normalization(mean=1.0, variance=4.0, invert=True),
    attention_flash_path=lambda: lambda x: keras.ops.dot_product_attention(*[x[..., None]] * 3),
)
CASES.add_layers(
    lambda: draw_normal(*VOLUME_SHAPE),
    conv3d_groups=lambda: L.Conv3D(4, 2, (1, 2, 3), "same", groups=2),
    conv3d_first=lambda: L.Conv3D(2, 2, padding="same", dilation_rate=(1, 2, 1), **CHANNELS_FIRST),
    transpose3d_stride_over_kernel=lambda: L.Conv3DTranspose(2, (1, 2, 3), 3, "same"),
    adaptive_3d=lambda: chain_layers(
        L.AdaptiveAveragePooling3D((4, 3, 3)), L.AdaptiveMaxPooling3D(2)
    ),
    global_max3d=lambda: chain_layers(L.SpatialDropout3D(0.5), L.GlobalMaxPooling3D()),
    conv_lstm3d=lambda: chain_layers(L.Reshape((2, 5, 3, 5, 4)), L.ConvLSTM3D(2, 2)),
)
CASES.add_layers(
    lambda: draw_pixels(9, 8, 3),
    equalization=lambda: chain_layers(L.Equalization(), L.Rescaling(2)),
    clahe=lambda: L.ContrastLimitedAdaptiveHistogramEqualization(tile_grid_size=(2, 2)),
    solarization=lambda: L.Solarization(0.2, 0.3),
    random_crop=lambda: L.RandomCrop(5, 4),
    random_colours=lambda: L.Pipeline(
        [
            L.RandomBrightness(0.2),
            L.RandomColorDegeneration(0.2),
            L.RandomColorJitter((0, 255), 0.2),
            L.RandomContrast(0.2),
            L.RandomGrayscale(),
            L.RandomHue(0.2),
            L.RandomInvert(),
            L.RandomPosterization(4),
            L.RandomSaturation(0.2),
            L.RandomSharpness(0.2),
        ]
    ),
    random_warps=lambda: chain_layers(
        L.AugMix(), L.RandomElasticTransform(), L.RandomPerspective()
    ),
    mosaic=lambda: L.Mosaic(),
    max_num_boxes=lambda: L.MaxNumBoundingBoxes(4),
    resizing_first=lambda: L.Resizing(5, 7, "lanczos3", **CHANNELS_FIRST),
)
# An eager call rounds this output to uint8, but `predict` and the ONNX model do not.
CASES.add_layers(
    lambda: draw_pixels(9, 8, 3, dtype="uint8"), resizing_uint8=lambda: L.Resizing(5, 13)
)
CASES.add_layers(
    lambda: draw_normal(400),
    mel_spectrogram=lambda: L.MelSpectrogram(64, 32, num_mel_bins=8),
)
for mode in ("log", "psd", "imag", "stft"):
    CASES.add_layers(
        lambda: draw_normal(100, 2),
        (None, 2),
        **{
            f"stft_spectrogram_{mode}": lambda mode=mode: L.STFTSpectrogram(
                mode, 16, 5, window=np.hanning(16)
            )
        },
    )
CASES.add_layers(
    lambda: draw_integers(6),
    reversible_embedding=lambda: L.ReversibleEmbedding(5, 3),
    hashing=lambda: L.Hashing(3),
    hashed_crossing=lambda: lambda x: L.HashedCrossing(3)((x[:, 0], x[:, 1])),
    integer_lookup=lambda: L.IntegerLookup(vocabulary=[3, 1, 4]),
    integer_lookup_masked=lambda: L.IntegerLookup(vocabulary=[9, -7, 2, 4, 30], mask_token=0),
    integer_lookup_buckets=lambda: L.IntegerLookup(vocabulary=[2], num_oov_indices=2),
    integer_lookup_inverted=lambda: L.IntegerLookup(vocabulary=[30, 10, 40], invert=True),
    integer_lookup_counted=lambda: L.IntegerLookup(vocabulary=[3, 1], output_mode="count"),
    text_vectorization=lambda: chain_layers(
        L.Lambda(lambda x: tf.as_string(x[:, 0])), L.TextVectorization(vocabulary=["1"])
    ),
    **{
        f"category_{mode}": lambda mode=mode: L.CategoryEncoding(5, mode)
        for mode in ("one_hot", "multi_hot", "count")
    },
)
for policy in ("mixed_float16", "mixed_bfloat16", "float16", "float64"):
    CASES.add_layers(
        lambda: draw_normal(*IMAGE_SHAPE),
        **{
            f"sequence_{policy}": lambda p=policy: chain_layers(
                L.DepthwiseConv2D(2, dtype=p),
                L.Conv2DTranspose(4, 2, 2, dtype=p, activation="gelu"),
                L.MaxPooling2D(4, dtype=p),
                L.Reshape((-1, 4), dtype=p),
                L.LayerNormalization(dtype=p),
                L.GRU(3, dtype=p, return_sequences=True),
            )
        },
    )

CASES.add_layers_per_version(
    lambda: draw_normal(*IMAGE_SHAPE),
    conv_bn_act=lambda L: chain_layers(
        L.Conv2D(6, 3, 2, "same", groups=2), L.BatchNormalization(), L.PReLU()
    ),
    dilated=lambda L: chain_layers(
        L.SeparableConv2D(3, 2, padding="same", dilation_rate=3),
        L.Conv2DTranspose(2, 2, dilation_rate=2),
    ),
    norms=lambda L: chain_layers(
        L.LayerNormalization(), L.GroupNormalization(-1), L.UnitNormalization()
    ),
    resample=lambda L: chain_layers(
        L.UpSampling2D((2, 3)), L.Resizing(7, 5, "bicubic"), L.CenterCrop(4, 4)
    ),
    augmentation=lambda L: chain_layers(
        L.RandomFlip(), L.RandomRotation(0.1), L.RandomZoom(0.1), L.RandomContrast(0.1)
    ),
    captured=lambda L: L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
    self_attention=lambda L: lambda x: L.MultiHeadAttention(2, 3, attention_axes=(1, 2))(x, x),
)
CASES.add_layers_per_version(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    (None, 4),
    dynamic_1d=lambda L: chain_layers(
        L.Conv1D(3, 2, 3, "same"),
        L.Conv1DTranspose(2, 2, 3),
        L.AveragePooling1D(2, 3, "same"),
        L.UpSampling1D(2),
    ),
    dynamic_attention=lambda L: lambda x: L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
    time_distributed=lambda L: L.TimeDistributed(L.Dense(2)),
    time_distributed_masked=lambda L: chain_layers(
        L.Reshape((-1, 2, 2)), L.Masking(), L.TimeDistributed(L.GRU(2))
    ),
)
CASES.add_layers_per_version(
    draw_tokens,
    masked_attention=lambda L: chain_layers(
        L.Embedding(10, 4, mask_zero=True), lambda x: L.Attention()([x, x])
    ),
)
CASES.add_layers_per_version(
    lambda: draw_normal(*VECTOR_SHAPE),
    dense_dot=lambda L: lambda x: L.Dot(1)([L.Dense(6, "gelu")(x), x * np.float32(2)]),
)


CASES.add_layers_per_version(
    lambda: draw_words(6),
    string_lookup=lambda L: chain_layers(L.StringLookup(vocabulary=VOCABULARY), L.Embedding(5, 3)),
    string_lookup_masked=lambda L: L.StringLookup(vocabulary=VOCABULARY, mask_token=""),
    string_lookup_round_trip=lambda L: chain_layers(
        L.StringLookup(vocabulary=VOCABULARY), L.StringLookup(vocabulary=VOCABULARY, invert=True)
    ),
    string_lookup_multi_hot=lambda L: L.StringLookup(
        vocabulary=VOCABULARY, output_mode="multi_hot"
    ),
    string_lookup_count=lambda L: L.StringLookup(
        vocabulary=VOCABULARY, output_mode="count", mask_token=""
    ),
    string_lookup_tf_idf=lambda L: L.StringLookup(
        vocabulary=VOCABULARY, output_mode="tf_idf", idf_weights=[0.2, 0.5, 0.9, 2]
    ),
)
CASES.add_layers_per_version(
    lambda: draw_words(1),
    string_lookup_one_hot=lambda L: L.StringLookup(
        vocabulary=VOCABULARY, output_mode="one_hot", max_tokens=8, pad_to_max_tokens=True
    ),
)


def build_quantized_case(mode):
    model, inputs = build_keras_case(chain_layers(L.Embedding(10, 8), L.Dense(4)), draw_tokens())
    model.quantize(mode)
    return model, inputs


for mode in ("int8", "int4", "float8"):
    CASES.add(f"quantised_{mode}", partial(build_quantized_case, mode))
CASES.expected_errors |= {
    "hashing": "StringToHashBucketFast",
    "hashed_crossing": "SparseCross",
    "text_vectorization": "StringSplitV2",
}


@CASES.register_case
def build_saved_model_layer():
    module = tf.Module()
    module.scale = tf.Variable(draw_normal(*VECTOR_SHAPE)[0])
    module.serve = tf.function(lambda x: x * module.scale, [tf.TensorSpec((None, *VECTOR_SHAPE))])
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(module, directory)
        return build_keras_case(L.TFSMLayer(directory), draw_normal(*VECTOR_SHAPE))
