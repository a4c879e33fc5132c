"""Networks with masks, tables, branches and independent dynamic axes, which the zoo lacks."""

import keras
from keras import layers, ops


class Expression(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self._function = function

    def call(self, x):
        return self._function(x)


def build_text_classifier() -> keras.Model:
    tokens, tags = (keras.Input((None,), dtype="int32") for _ in range(2))
    pooled = []
    for x, row_count in ((tokens, 30_000), (tags, 2_000)):
        x = layers.Dense(16, "relu6")(layers.Embedding(row_count, 16, mask_zero=True)(x))
        pooled.append(layers.GlobalAveragePooling1D()(x))
    return keras.Model([tokens, tags], layers.Dense(4)(layers.Concatenate()(pooled)))


def build_masked_sensor_network() -> keras.Model:
    signal = keras.Input((20, 6))
    x = layers.Dense(12, "relu6")(layers.Masking(-1.0)(signal))
    return keras.Model(signal, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def build_tabular_network() -> keras.Model:
    """Each block compresses outliers, with a branch for the batch or for each element."""
    ids, features = [keras.Input((1,), dtype="int32") for _ in range(3)], keras.Input((8,))
    rows = [layers.Flatten()(layers.Embedding(50_000, 8)(x)) for x in ids]
    x = layers.Concatenate()([*rows, features])
    for limit in (5.0, 20.0, 100.0):
        x = layers.Dense(16)(x)
        x = Expression(lambda x, n=limit: ops.where(ops.abs(x) > n, x / 2, x))(x)
        x = Expression(lambda x, n=limit: ops.cond(ops.max(x) > n, lambda: x / n, lambda: x + 0.1))(
            x
        )
    return keras.Model([*ids, features], layers.Dense(2)(x))


def build_dual_encoder() -> keras.Model:
    """Truncate two sequences, and divide the sum of each one's features by its length."""
    sequences, pooled = [keras.Input((None, 6)) for _ in range(2)], []
    for sequence, max_length in zip(sequences, (100, 300), strict=True):
        x = layers.Dense(8, "tanh")(Expression(lambda x, n=max_length: x[:, :n])(sequence))
        mean = Expression(lambda x: ops.sum(x[0], 1) / ops.cast(ops.shape(x[1])[1], "float32"))
        pooled.append(mean([x, sequence]))
    return keras.Model(sequences, layers.Dense(2)(layers.Concatenate()(pooled)))


BOUNDARY_NETWORKS = {
    "text_classifier": build_text_classifier,
    "masked_sensor": build_masked_sensor_network,
    "tabular": build_tabular_network,
    "dual_encoder": build_dual_encoder,
}
