"""Start the child process, and serve its requests until it returns the command's result."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cnnx.api.backend_process.protocol import Channel, Job, MessageType
from cnnx.errors import CnnxError, summarize_error
from cnnx.messages import IS_COMMAND_LINE
from cnnx.progress import ProgressEvent, ignore_progress
from cnnx.sources.keras.backends.pickling import serialize_value
from cnnx.sources.keras.backends.selection import TENSORFLOW, get_keras_backend, is_keras3_layer

_EXIT_TIMEOUT_SECONDS = 10
# The model's code may import JAX in the child too, which would reserve most of a GPU's memory.
_CHILD_ENVIRONMENT = {"KERAS_BACKEND": TENSORFLOW, "KERAS_NNX_ENABLED": "0", "JAX_PLATFORMS": "cpu"}


def run_in_child_process(
    command_name: str, arguments: dict[str, Any], source_parameter: str
) -> Any:
    progress, server = arguments.pop("progress", ignore_progress), None
    if is_keras3_layer(arguments[source_parameter]):
        from cnnx.sources.keras.backends.model_server import ModelServer

        server = ModelServer(arguments.pop(source_parameter))
    model = None if server is None else server.payload
    job = _create_job(command_name, arguments, source_parameter, model)
    with _start_child_process() as (process, channel):
        reply: tuple[MessageType, Any] = MessageType.JOB, job
        while True:
            message_type, content = _exchange_messages(process, channel, reply)
            if message_type is MessageType.PROGRESS:
                progress(ProgressEvent(*content))
                reply = MessageType.RESULT, None
            elif message_type is MessageType.MODEL_REQUEST and server is not None:
                try:
                    reply = MessageType.RESULT, server.handle_request(*content)
                except CnnxError as error:
                    reply = MessageType.ERROR, error
            elif message_type is MessageType.ERROR:
                raise content
            else:
                return content


def _create_job(
    command_name: str, arguments: dict[str, Any], source_parameter: str, model: bytes | None
) -> Job:
    settings = None
    if "keras" in sys.modules:
        from cnnx.sources.keras.backends.settings import KerasSettings

        settings = serialize_value(KerasSettings.capture(include_custom_objects=model is None))
    try:
        pickled_arguments, handlers = map(serialize_value, (arguments, _get_user_handlers()))
    except Exception as error:
        raise CnnxError(
            "Cannot pass the arguments and op handlers to a process with Keras's TensorFlow "
            f"backend: {summarize_error(error)}\nPass arrays, paths and picklable custom objects."
        ) from error
    return Job(
        command_name,
        source_parameter,
        backend=get_keras_backend(),
        is_command_line=IS_COMMAND_LINE.get(),
        is_torch_imported="torch" in sys.modules,
        arguments=pickled_arguments,
        handlers=handlers,
        keras_settings=settings,
        model=model,
    )


def _get_user_handlers() -> dict[str, Any]:
    handlers = getattr(sys.modules.get("cnnx.translate.registry"), "HANDLERS", {})
    return {
        op_type: handler
        for op_type, handler in handlers.items()
        if not getattr(handler, "func", handler).__module__.startswith("cnnx.")
    }


def _exchange_messages(
    process: subprocess.Popen[bytes], channel: Channel, message: tuple[MessageType, Any]
) -> tuple[MessageType, Any]:
    try:
        channel.send_message(*message)
        return channel.receive_message()
    except (EOFError, OSError) as error:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT_SECONDS)
        raise CnnxError(
            f"The process with Keras's TensorFlow backend exited with status {process.returncode}. "
            "Check its error output, and the available memory."
        ) from error


@contextmanager
def _start_child_process() -> Iterator[tuple[subprocess.Popen[bytes], Channel]]:
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, **_CHILD_ENVIRONMENT}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "cnnx.api.backend_process.child"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment | {"PYTHONPATH": search_path},
    )
    assert process.stdin is not None and process.stdout is not None
    try:
        yield process, Channel(process.stdout, process.stdin)
    finally:
        process.terminate()  # The child removes its temporary files first.
        for pipe in (process.stdin, process.stdout):
            with suppress(OSError):
                pipe.close()
        try:
            process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
