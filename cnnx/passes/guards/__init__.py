"""Guards for the inputs on which onnxruntime's kernels differ from TensorFlow's.

Guards run last, so the other passes match unguarded ops. A guard is added only where the graph can
produce such an input, or amplify the difference.
"""

from collections import Counter

import onnx_ir as ir

from cnnx.graphs.editing import remove_dead_code
from cnnx.passes.guards import (
    empty_tensors,
    fake_quantization,
    integers,
    nan_propagation,
    recurrent_nan,
    saturation,
    strings,
)
from cnnx.passes.rewriting import record_matches

_GUARDS = (
    fake_quantization.guard_nan_quantizers,
    fake_quantization.guard_requantization,
    saturation.guard_sigmoids,
    saturation.fuse_log_softmax,
    nan_propagation.guard_nan_reductions,
    recurrent_nan.guard_nan_sequences,
    empty_tensors.guard_empty_means,
    empty_tensors.guard_empty_sequences,
    empty_tensors.guard_empty_einsums,
    integers.guard_integer_reductions,
    integers.guard_integer_divisions,
    strings.guard_string_gathers,
)


def guard_kernels(model: ir.Model) -> None:
    for guard in _GUARDS:
        nodes = list(model.graph.all_nodes())
        guard(model)
        record_matches(model, Counter({guard.__name__: sum(n.graph is None for n in nodes)}))
    remove_dead_code(model)
