"""The exception types that several packages raise."""

from collections.abc import Sequence

type Cut = dict[str, tuple[str, ...]]  # The options `inputs` and `outputs` of an export.

_UNSUPPORTED_ADVICE = (
    "Replace them in the model, or translate them with cnnx.register_handler.\n"
    "Or compute them in the application, and export the layers before and after them separately."
)


class CnnxError(Exception):
    """A failure that the user can correct. The CLI prints it without a traceback."""


class ModelLoadError(CnnxError):
    """onnxruntime cannot load the model."""


class InputShapeError(CnnxError):
    """An input is empty, or smaller than a convolution or pooling window of the model."""


class UnsupportedOpsError(CnnxError):
    """The source uses TensorFlow ops that have no ONNX equivalent."""

    def __init__(
        self,
        layers_by_op: dict[str, list[str]],
        reasons: dict[str, str],
        cut: Cut | None = None,
        command: str = "",
        advice: str = _UNSUPPORTED_ADVICE,
        candidates: Sequence[tuple[Cut, int]] = (),
    ):
        """`cut` holds the `inputs` or `outputs` that exclude the ops, and `command` passes them.

        `candidates` are untested cuts, each with the count of weighted nodes that it must keep.
        """
        self.candidates = candidates
        self.layers_by_op, self.reasons, self.cut = layers_by_op, reasons, cut or {}
        lines = ["Export failed at translation: these TensorFlow ops have no ONNX equivalent."]
        for op, layers in sorted(layers_by_op.items()):
            more = f" and {len(layers) - 3} more" if len(layers) > 3 else ""
            reason = f": {reasons[op]}" if reasons.get(op) else ""
            lines.append(f"  {op} in {', '.join(map(repr, layers[:3]))}{more}{reason}")
        if command:
            advice = f"To export the model without them:\n  {command}"
        super().__init__("\n".join([*lines, f"No file was written. {advice}"]))


class HandlerError(CnnxError):
    """The handler of a TensorFlow op has a bug."""


def summarize_error(error: BaseException) -> str:
    """Return the line of a library's error message that states the cause."""
    lines = (line.strip() for line in str(error).splitlines())
    # Keras and AutoGraph put the context first and the cause after it.
    context = ("Exception encountered", "in user code", "File ", "Graph execution error")
    causes = [line for line in lines if line and not line.startswith(context)]
    errors = [line for line in causes if line.split(":")[0].endswith("Error")]
    summary = next(iter(errors + causes), type(error).__name__)
    return summary.replace("\x1b[1m", "").replace("\x1b[0m", "")[:300]


class ProviderError(CnnxError):
    """The provider is unknown, unavailable or failing, regardless of the model's inputs."""
