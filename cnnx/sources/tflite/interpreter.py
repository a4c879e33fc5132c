"""Run a TFLite model in the LiteRT interpreter."""

import importlib.util
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tensorflow.lite.python import interpreter as bundled_interpreter

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.tflite import crash_probe
from cnnx.stderr_redirection import suppress_native_stderr

_LITERT_ADVICE = "If a newer converter wrote the file, install ai-edge-litert and try again."


class TfliteInterpreter:
    """Creates the interpreter lazily, after tracing has validated the operators.

    LiteRT does not validate a file's operators, and corrupt ones can crash it.
    """

    def __init__(
        self,
        content: bytes,
        outputs: Sequence[int],
        zeroed_tensors: Sequence[int] = (),
        uses_xnnpack: bool = False,
        state_tensors: Sequence[tuple[int, int]] = (),
        may_crash: bool = False,
    ):
        """`zeroed_tensors` are cleared before each run. XNNPACK exposes only the graph outputs.

        Each pair of `state_tensors` is one more argument of `run`, and one more result. With
        `may_crash`, a child process makes the first run.
        """
        self._content, self._outputs = content, [*outputs, *(last for _, last in state_tensors)]
        self._state_inputs = [first for first, _ in state_tensors]
        self.incoming_state: dict[int, np.ndarray] = {}  # Of the last run, by tensor index.
        self._zeroed_tensors, self._uses_xnnpack = zeroed_tensors, uses_xnnpack
        self._may_crash = may_crash
        self._active: Any = None  # The first interpreter that ran the model.

    @cached_property
    def _bundled(self) -> Any:
        return self._create_interpreter(bundled_interpreter)

    @cached_property
    def _standalone(self) -> Any:
        return self._create_interpreter(importlib.import_module("ai_edge_litert.interpreter"))

    def _create_interpreter(self, module: Any) -> Any:
        resolver = "AUTO" if self._uses_xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        with warnings.catch_warnings(action="ignore"):
            return module.Interpreter(
                model_content=self._content,
                experimental_op_resolver_type=module.OpResolverType[resolver],
                experimental_preserve_all_tensors=not self._uses_xnnpack,
            )

    def check_for_crash(self, arrays: Sequence[np.ndarray]) -> None:
        def run_model(content: bytes) -> None:
            state = [(index, index) for index in self._state_inputs]
            TfliteInterpreter(content, [], (), self._uses_xnnpack, state).run(arrays)

        if self._may_crash:
            self._may_crash = not crash_probe.check_for_crash(self._content, run_model)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run TensorFlow's interpreter, or the newer one of ai-edge-litert if that fails."""
        self.check_for_crash(arrays)
        with suppress_native_stderr():
            try:
                self._invoke(self._active or self._bundled, arrays)
            except (RuntimeError, ValueError) as error:
                if self._active is not None:
                    raise
                if importlib.util.find_spec("ai_edge_litert") is None:
                    cause = summarize_error(error).rstrip(".")
                    raise CnnxError(f"{cause}. {_LITERT_ADVICE}") from error
                self._invoke(self._standalone, arrays)
        return list(map(self.get_tensor, self._outputs))

    def _invoke(self, interpreter: Any, arrays: Sequence[np.ndarray]) -> None:
        indices = [details["index"] for details in interpreter.get_input_details()]
        arrays, state = arrays[: len(indices)], arrays[len(indices) :]
        self.incoming_state = dict(zip(self._state_inputs, state, strict=True))
        for index, array in zip(indices, arrays, strict=True):
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        for index, array in (*self.incoming_state.items(), *zip(indices, arrays, strict=True)):
            interpreter.set_tensor(index, array)
        for index in self._zeroed_tensors:
            interpreter.tensor(index)().fill(0)
        interpreter.invoke()
        self._active = interpreter

    def resume(self, array: np.ndarray) -> None:
        """Run again on the only input, without a reset of the variables."""
        self._active.set_tensor(self._active.get_input_details()[0]["index"], array)
        self._active.invoke()

    def get_tensor(self, index: int) -> np.ndarray:
        """Return the value of the tensor at `index` after the last run."""
        return self._active.get_tensor(index)

    def list_int8_scratch_tensors(self, first_index: int) -> list[np.ndarray]:
        """Return the int8 tensors that the kernels appended to the file's, from `first_index`."""
        return [
            self.get_tensor(details["index"])
            for details in self._active.get_tensor_details()
            if details["index"] >= first_index and details["dtype"] == np.int8
            if details["shape"].size and details["shape"].all()
        ]
