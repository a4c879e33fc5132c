"""Compare the unoptimized ONNX graph and that of each target with their TensorFlow source.

All graphs run directly on onnxruntime with fixed tolerances, independently of cnnx's
verification. The x86 graph also runs in the reference executor.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

from cnnx import reference, sources
from cnnx.errors import CnnxError
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.finalize_names import finalize_model
from cnnx.targets import CUDA, TARGETS, X86
from cnnx.targets.cuda_kernels import list_cpu_nodes
from cnnx.translate import translate_source

TOLERANCE = 1e-4  # Relative to the maximum magnitude of an output.
HALF_TOLERANCE = 5e-2  # The source rounds to 16-bit floats, but the ONNX model uses float32.


@dataclass(frozen=True)
class SourceComparison:
    model_bytes: bytes  # The serialized model of the x86 target.
    notes: list[str]
    runs: list[tuple[dict[str, np.ndarray], list[np.ndarray]]]  # (feeds, outputs)
    cuda_cpu_ops: set[str]  # The op types of the cuda target's model that have no CUDA kernel.

    @property
    def op_types(self) -> list[str]:
        return list_op_types(self.model_bytes)


def list_op_types(content: bytes) -> list[str]:
    """Return the op types in the main graph of the serialized model `content`."""
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


def compare_with_source(source, inputs) -> SourceComparison:
    """Raise AssertionError if the outputs differ, or CnnxError if cnnx rejects `source`."""
    loaded = sources.load_source(source)
    translation = translate_source(loaded)
    models = {
        name: target.optimize(translation.model, legalize=False) for name, target in TARGETS.items()
    }
    models["unoptimized"] = translation.model
    is_half = any("float16" in note for note in translation.notes)
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    test_feeds, expected_outputs = zip(*_generate_test_cases(loaded, inputs), strict=True)
    for stage, model in models.items():
        (target := TARGETS.get(stage, X86)).guard_kernels(model)
        model = target.expand_layers(model)
        finalize_model(model, [spec.name for spec in loaded.outputs], {})
        content = serialize_model(model)
        onnx.checker.check_model(content, full_check=True)
        session = open_session(content)
        results = [session.run(None, feeds) for feeds in test_feeds]
        for actual, expected in zip(results, expected_outputs, strict=True):
            assert_close(actual, expected, tolerance, stage)
        if stage == X86.name:
            reference_outputs = reference.run(model, test_feeds[0], dtype=None).values()
            assert_close(reference_outputs, expected_outputs[0], tolerance, "reference")
            model_bytes, runs = content, list(zip(test_feeds, results, strict=True))
    nodes = {node.name: node for node in models[CUDA.name].graph.all_nodes()}
    cpu_ops = {
        "strings" if any(x and x.dtype.is_string() for x in nodes[name].inputs) else op_type
        for name, op_type in list_cpu_nodes(models[CUDA.name])
    }
    return SourceComparison(model_bytes, translation.notes, runs, cpu_ops)


def open_session(content):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)


def _generate_test_cases(loaded, inputs):
    """Yield (feeds, source outputs) for `inputs` and for `inputs` with shorter dynamic axes.

    Dynamic axes are first shortened by one element, then to size 1 if the source accepts size 1.
    """
    for stop in (None, -1, 1):
        feeds = {}
        for spec, array in zip(loaded.inputs, inputs, strict=True):
            dynamic_stops = [stop and 1, *[stop] * len(spec.shape)]  # The batch axis gets size 1.
            stops = [
                None if isinstance(n, int) else dynamic_stops[i] for i, n in enumerate(spec.shape)
            ]
            feeds[spec.name] = np.array(array[tuple(map(slice, stops))])
        try:
            outputs = list(loaded.run(feeds).values())
        except CnnxError:
            if stop != 1:
                raise
            continue
        # For an input below a window's size, oneDNN's Conv3D returns that input unchanged.
        pairs = zip(loaded.outputs, outputs, strict=True)
        if stop != 1 or all(
            y.size and (y.dtype.hasobject or np.isfinite(y).all()) and spec.accepts_shape(y.shape)
            for spec, y in pairs
        ):
            yield feeds, outputs


def assert_close(actual_outputs, expected_outputs, tolerance, label):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        actual_type, expected_type = (f"{a.dtype}{list(a.shape)}" for a in (actual, expected))
        assert actual_type == expected_type, f"{label}: {actual_type}, expected {expected_type}"
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, err_msg=label)
            continue
        expected = expected.astype("float64")
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
        np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=label)
