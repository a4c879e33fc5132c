"""The baseline exporters and runtimes, each on its own conversion of the same Keras model.

Conversion is slow, so the files are cached. Each loader returns a call that computes the outputs.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

from tools.benchmark.keras_export import CACHE_DIRECTORY, get_keras_export

os.environ["CI"] = "true"  # It disables OpenVINO's telemetry, if that package is installed.

THREAD_COUNT = 2
type InferenceCall = Callable[[], list[np.ndarray]]


def create_session(path: Path, disabled_optimizers: Sequence[str] = ()) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    options.log_severity_level = 4
    # Otherwise the threads of an idle session spin, and take cores from the next measurement.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(
        path, options, providers=["CPUExecutionProvider"], disabled_optimizers=disabled_optimizers
    )


def bind_onnxruntime(
    path: Path,
    x: np.ndarray,
    extra_feeds: dict[str, np.ndarray] | None = None,
    disabled_optimizers: Sequence[str] = (),
) -> InferenceCall:
    session = create_session(path, disabled_optimizers)
    first, *rest = (spec.name for spec in session.get_inputs())
    return partial(
        session.run, None, {first: x} | {name: (extra_feeds or {})[name] for name in rest}
    )


def load_keras_baseline(name: str, x: np.ndarray) -> InferenceCall:
    path, feeds = get_keras_export(name)
    return bind_onnxruntime(path, x, feeds)


def load_onnxslim_baseline(name: str, x: np.ndarray) -> InferenceCall:
    return bind_onnxruntime(get_converted_path(name, "slim.onnx"), x, get_keras_export(name)[1])


def load_litert_baseline(name: str, x: np.ndarray) -> InferenceCall:
    return bind_litert(get_converted_path(name, f"{len(x)}.tflite"), x)


def bind_litert(path: Path, x: np.ndarray) -> InferenceCall:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=THREAD_COUNT)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_indices = [details["index"] for details in interpreter.get_output_details()]

    def run_interpreter() -> list[np.ndarray]:
        interpreter.set_tensor(input_index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return run_interpreter


def load_openvino_baseline(name: str, x: np.ndarray) -> InferenceCall:
    return bind_openvino(get_converted_path(name, "xml"), x)


def bind_openvino(path: Path, x: np.ndarray) -> InferenceCall:
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    model.reshape(list(x.shape))
    config = {
        "INFERENCE_PRECISION_HINT": "f32",  # Its default is bfloat16 where the CPU has it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREAD_COUNT,
        "ENABLE_CPU_PINNING": False,  # It would pin this process's main thread too.
    }
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda: list(request.infer([x], share_inputs=True).values())


BASELINE_LOADERS = {
    "Keras": load_keras_baseline,
    "onnxslim": load_onnxslim_baseline,
    "LiteRT": load_litert_baseline,
    "OpenVINO": load_openvino_baseline,
}


def get_converted_path(name: str, suffix: str) -> Path:
    if not (CACHE_DIRECTORY / f"{name}.peers").exists():
        # A subprocess keeps TensorFlow's threads and memory out of the measurements.
        subprocess.run([sys.executable, "-m", __name__, name], check=True, capture_output=True)
    if not (path := CACHE_DIRECTORY / f"{name}.{suffix}").exists():
        raise RuntimeError(f"{name} could not be converted to {suffix}")
    return path


def _convert_network(name: str) -> None:
    import onnxslim as slim
    import openvino as ov
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    from tools.model_zoo import networks

    model, (x,) = networks.build_network(name)

    def freeze_graph(batch: int | None) -> object:
        spec = tf.TensorSpec((batch, *x.shape[1:]))
        traced = tf.function(lambda x: model(x, training=False)).get_concrete_function(spec)
        return convert_variables_to_constants_v2(traced, lower_control_flow=False)

    def write_onnxslim(path: Path) -> None:
        slim.slim(str(get_keras_export(name)[0]), str(path))

    def write_litert(batch: int, path: Path) -> None:
        # LiteRT is fastest with a static batch size, and its recurrent layers require one.
        path.write_bytes(
            tf.lite.TFLiteConverter.from_concrete_functions([freeze_graph(batch)]).convert()
        )

    def write_openvino(path: Path) -> None:
        try:
            converted = ov.convert_model(model)
        except Exception:  # Its front end takes a frozen graph where it fails on Keras 3.
            converted = ov.convert_model(freeze_graph(None).graph.as_graph_def())
        ov.save_model(converted, path, compress_to_fp16=False)

    jobs = {"slim.onnx": write_onnxslim, "xml": write_openvino}
    jobs |= {f"{batch}.tflite": partial(write_litert, batch) for batch in (1, 16)}
    failures = []
    for suffix, job in jobs.items():
        try:
            job(CACHE_DIRECTORY / f"{name}.{suffix}")
        except Exception as error:
            failures.append(f"{suffix}: {error}\n")
    (CACHE_DIRECTORY / f"{name}.peers").write_text("".join(failures))


if __name__ == "__main__":
    for network in sys.argv[1:]:
        _convert_network(network)
