"""Temporal convolutional networks of keras-tcn."""

from functools import partial

USES_LEGACY_KERAS = False


def _build_model(**options):
    import keras
    from tcn import TCN

    sequence = keras.Input((64, 4))
    features = TCN(nb_filters=16, dilations=(1, 2, 4), use_batch_norm=True, **options)(sequence)
    return keras.Model(sequence, keras.layers.Dense(3)(features))


ARCHITECTURES = {
    "causal_tcn": _build_model,
    "noncausal_tcn": partial(_build_model, padding="same", return_sequences=True),
}
