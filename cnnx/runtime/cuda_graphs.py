"""Replay a CUDA graph for input shapes that recur, instead of launching each kernel.

Each graph has its own session, so that no other call can free the workspaces that it refers to, and
its own thread, because onnxruntime stores a captured graph per thread.
"""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort

from cnnx.runtime.closeness import are_floats_close
from cnnx.tensor_spec import Arrays

type _Shapes = tuple[tuple[int, ...], ...]
type SessionFactory = Callable[[], ort.InferenceSession]

MAX_GRAPHS = 4  # Each one holds a copy of the weights on the device.
CALLS_BEFORE_CAPTURE = 4
_MAX_COUNTED_SHAPES = 1024
# A replay launches the same kernels, but atomic additions make some of them nondeterministic.
_TOLERANCE, _REDUCED_PRECISION_TOLERANCE = 1e-4, 1e-2
# CUDA rejects allocations and copies on every thread while one thread captures a graph.
DEVICE_LOCK = threading.RLock()


class CapturedGraph:
    """A CUDA graph with the device buffers that it reads and writes."""

    def __init__(self, session: ort.InferenceSession, feeds: Arrays, outputs: Arrays):
        self._session, self._binding = session, session.io_binding()
        self._thread = ThreadPoolExecutor(1, "cnnx-cuda-graph")
        # The capture uses other values than `feeds`, which exposes an input that a replay ignores.
        self._inputs = {
            name: copy_to_device(_create_distinct_array(x)) for name, x in feeds.items()
        }
        self._outputs = {
            name: copy_to_device(_create_distinct_array(y)) for name, y in outputs.items()
        }
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in self._outputs.items():
            self._binding.bind_ortvalue_output(name, value)
        self.replay()  # onnxruntime warms up and captures during the first call.

    def run(self, feeds: Arrays) -> Arrays:
        for name, array in feeds.items():
            self._inputs[name].update_inplace(np.asarray(array, order="C"))
        self.replay()
        return {name: value.numpy() for name, value in self._outputs.items()}

    def replay(self) -> None:
        with DEVICE_LOCK:
            self._binding.synchronize_inputs()  # The copies use another stream than the graph.
            self._thread.submit(self._session.run_with_iobinding, self._binding).result()


class GraphCache:
    """Route each call to a verified graph for its shapes, or else to `run_kernels`."""

    def __init__(
        self,
        run_kernels: Callable[[Arrays], Arrays],
        create_session: SessionFactory,
        has_reduced_precision: bool,
    ):
        self._run_kernels, self._create_session = run_kernels, create_session
        self._has_reduced_precision = has_reduced_precision
        self._graphs: dict[_Shapes, CapturedGraph] = {}
        self._call_counts: Counter[_Shapes] = Counter()
        self.failure: str | None = None  # Why no further graph is captured.

    def run(self, feeds: Arrays) -> Arrays:
        """The caller must hold `DEVICE_LOCK`."""
        if graph := self._graphs.get(shapes := _get_shapes(feeds)):
            return graph.run(feeds)
        outputs = self._run_kernels(feeds)
        if len(self._call_counts) >= _MAX_COUNTED_SHAPES:
            self._call_counts.clear()
        self._call_counts[shapes] += 1
        if self._call_counts[shapes] >= CALLS_BEFORE_CAPTURE:
            self.capture_graph(feeds, outputs)
        return outputs

    def capture_graph(self, feeds: Arrays, expected: Arrays) -> CapturedGraph | None:
        """Return the graph for the shapes of `feeds`, if its replay gives `expected`."""
        shapes, arrays = _get_shapes(feeds), (*feeds.values(), *expected.values())
        if shapes in self._graphs or self.failure or len(self._graphs) >= MAX_GRAPHS:
            return self._graphs.get(shapes)
        if not all(isinstance(a, np.ndarray) and a.size and not a.dtype.hasobject for a in arrays):
            return None
        try:
            graph = CapturedGraph(self._create_session(), feeds, expected)
            actual = graph.run(feeds)
        except Exception as error:  # onnxruntime's exceptions have no common base class.
            self.failure = f"the capture failed: {str(error).strip().splitlines()[0]}"
            return None
        if not are_outputs_close(actual, expected, self._has_reduced_precision):
            self.failure = "the first replay differed from an ordinary run."
            return None
        self._graphs[shapes] = graph
        return graph


def are_outputs_close(actual: Arrays, expected: Arrays, has_reduced_precision: bool) -> bool:
    tolerance = _REDUCED_PRECISION_TOLERANCE if has_reduced_precision else _TOLERANCE
    return all(_is_close(actual[name], y, tolerance) for name, y in expected.items())


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if expected.dtype.kind != "f" or actual.shape != expected.shape:
        return np.array_equal(actual, expected)
    return are_floats_close(actual, expected, tolerance)


def _get_shapes(feeds: Arrays) -> _Shapes:
    return tuple(array.shape for array in feeds.values())


def _create_distinct_array(array: np.ndarray) -> np.ndarray:
    return np.full(array.shape, not array.any(), array.dtype)


def copy_to_device(array: np.ndarray) -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"), "cuda", 0)
