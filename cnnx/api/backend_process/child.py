"""The child process: run one command on Keras's TensorFlow backend."""

import importlib
import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import cnnx
from cnnx.api.artifacts import Artifacts
from cnnx.api.backend_process.protocol import Channel, Job, MessageType, SerializedReproducer
from cnnx.errors import CnnxError, summarize_error
from cnnx.messages import IS_COMMAND_LINE
from cnnx.progress import ProgressEvent
from cnnx.sources.tensorflow_import import import_tensorflow
from cnnx.verification.report.results import Report, Stage, VerificationError

if TYPE_CHECKING:
    from cnnx.sources.keras.backends.remote_model import RemoteModel


def main() -> None:
    # The parent handles Ctrl-C, and then sends SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # The model's code may print.
    with suppress(KeyboardInterrupt):
        try:
            result = MessageType.RESULT, _run_job(channel.receive_message()[1], channel)
        except (CnnxError, MemoryError) as error:
            result = MessageType.ERROR, error
        except Exception as error:
            error.add_note(f"In the child process:\n{traceback.format_exc()}")
            result = MessageType.ERROR, error
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdout.flush()
        with suppress(BrokenPipeError):
            channel.send_message(*result)


def _send_request(channel: Channel, message_type: MessageType, *content: Any) -> Any:
    try:
        channel.send_message(message_type, content)
        reply_type, reply = channel.receive_message()
    except EOFError, BrokenPipeError:  # The parent has exited, so nothing may be written.
        raise KeyboardInterrupt from None
    if reply_type is MessageType.ERROR:
        raise reply
    return reply


def _run_job(job: Job, channel: Channel) -> Any:
    def send_progress(event: ProgressEvent) -> None:
        _send_request(channel, MessageType.PROGRESS, event.stage, event.completed, event.total)

    IS_COMMAND_LINE.set(job.is_command_line)
    if job.is_torch_imported:  # Importing PyTorch after TensorFlow can crash the process.
        importlib.import_module("torch")
    arguments, remote = _load_job(job, channel)
    try:
        result = getattr(cnnx, job.command_name)(**arguments, progress=send_progress)
    except VerificationError as error:
        raise VerificationError(_prepare_report(error.report, remote)) from None
    return _prepare_report(result, remote) if isinstance(result, Report) else result


def _load_job(job: Job, channel: Channel) -> tuple[dict[str, Any], RemoteModel | None]:
    """Restore the caller's settings and handlers; return the command's arguments and the model."""
    try:
        if job.keras_settings is not None:
            import_tensorflow()
            pickle.loads(job.keras_settings).apply()
        for op_type, handler in pickle.loads(job.handlers).items():
            cnnx.register_handler(op_type)(handler)
        arguments = pickle.loads(job.arguments)
        if job.model is None:
            return arguments, None
        from cnnx.sources.keras.backends.remote_model import RemoteModel

        send_request = partial(_send_request, channel, MessageType.MODEL_REQUEST)
        remote = RemoteModel(job.model, job.backend, send_request)
    except Exception as error:
        raise CnnxError(
            f"Cannot load the model's code on Keras's TensorFlow backend: {summarize_error(error)}"
            "\nThe modules that define its layers must be importable with KERAS_BACKEND=tensorflow."
        ) from error
    return arguments | {job.source_parameter: remote}, remote


def _prepare_report(report: Report, remote: RemoteModel | None) -> Report:
    """Add the cause of a difference between the backends to `report`, and make it picklable."""
    from cnnx.sources.keras.backends.diagnosis import describe_backend_difference

    mismatch = report.first_mismatch
    if remote is not None and mismatch is not None and mismatch.stage is Stage.CONVERSION:
        report.doubt = describe_backend_difference(remote) or report.doubt
        Artifacts(report.attachments.get("report"), None).write(report)
    if report.reproducer is not None:
        serialized = SerializedReproducer.from_reproducer(report.reproducer)
        report.reproducer = serialized  # type: ignore[assignment]
    return report


if __name__ == "__main__":
    main()
