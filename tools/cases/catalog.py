"""All case tables by name."""

from tools.cases import keras_layers, keras_ops, more_layers, recurrent, regressions, tensorflow_ops

LAYER_TABLES = {
    "layers": keras_layers.CASES,
    "more_layers": more_layers.CASES,
    "reported": regressions.CASES,
    "native_recurrent": recurrent.FUSED_CASES,
    "looped_recurrent": recurrent.LOOP_CASES,
}
CASE_TABLES = LAYER_TABLES | {"tensorflow_ops": tensorflow_ops.CASES, "keras_ops": keras_ops.CASES}
