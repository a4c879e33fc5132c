"""Run LiteRT in a forked child first, because its kernels abort on some quantization scales.

A fork takes milliseconds, whereas a new process would have to import TensorFlow.
"""

import bisect
import faulthandler
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress

from cnnx.errors import CnnxError
from cnnx.sources.tflite.flatbuffer_model import TfliteModel, TfliteSubgraph
from cnnx.stderr_redirection import suppress_native_stderr

# In seconds. The child may be slow, or wait for a lock that another thread held during the fork.
_TIMEOUT = 20
_CRASH_SIGNALS = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP")


def check_for_crash(content: bytes, run_model: Callable[[bytes], object]) -> bool:
    """Raise a `CnnxError` if `run_model(content)` kills its process.

    Return False if it raises an exception, so that other inputs may still reach a crash.
    """
    if (signal_name := _get_crash_signal(code := _run_in_child(content, run_model))) is None:
        return code != 1
    model = TfliteModel(content)
    graph = model.subgraphs[0]

    def does_prefix_crash(index: int) -> bool:
        graph.raw.operators = [operator.raw for operator in graph.operators[: index + 1]]
        graph.raw.outputs, model.raw.signatureDefs = [], None
        model.reload_subgraphs()
        return _get_crash_signal(_run_in_child(model.to_bytes(), run_model)) is not None

    index = bisect.bisect_left(range(len(graph.operators)), True, key=does_prefix_crash)
    raise CnnxError(
        f"LiteRT crashes with {signal_name} {_format_location(graph, index)}, so cnnx cannot "
        "verify a file against it. No file was written.\n"
        "Export the source model of the TFLite file, or convert it again with that layer in "
        "float32."
    )


def _run_in_child(content: bytes, run_model: Callable[[bytes], object]) -> int:
    """Return the child's exit code: 1 after an exception, or the negated number of a signal."""
    if sys.platform != "linux":  # Windows has no fork, and macOS's libraries do not survive one.
        return 0
    with suppress(OSError), suppress_native_stderr():  # A fork fails if memory is low.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process_id = os.fork()
        if process_id:
            return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        try:
            import resource  # Windows does not have this module.

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            faulthandler.disable()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_TIMEOUT)
            run_model(content)
            os._exit(0)
        finally:
            os._exit(1)
    return 0


def _get_crash_signal(exit_code: int) -> str | None:
    return next((x for x in _CRASH_SIGNALS if getattr(signal, x, None) == -exit_code), None)


def _format_location(graph: TfliteSubgraph, index: int) -> str:
    if index == len(graph.operators):
        return "on this file"
    operator = graph.operators[index]
    tensors = (graph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0)
    scales = [f"{x.dtype} {x.quantization.scale.max():.3g}" for x in tensors if x.quantization]
    details = f"; the scales of its inputs and outputs are {', '.join(scales)}" * bool(scales)
    return f"in {graph.get_layer_name(operator)!r} ({operator.op_type}{details})"
