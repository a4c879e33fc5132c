"""Print results on stdout, and progress and errors on stderr, without any library's log."""

import gc
import json
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO

import typer
from rich.console import Console
from rich.text import Text

import cnnx
from cnnx.cli.report_formatting import format_report
from cnnx.garbage_collection import freeze_existing_objects
from cnnx.messages import IS_COMMAND_LINE
from cnnx.progress import ProgressEvent
from cnnx.stderr_redirection import suppress_native_stderr

if TYPE_CHECKING:
    from rich.progress import Progress

EXIT_CHECK_FAILED, EXIT_INVALID_INPUT, EXIT_INTERRUPTED = 1, 2, 130


class Reporter:
    def __init__(self, stdout: TextIO, is_json: bool):
        self._is_json = is_json
        # Names come from users' models, so no text is parsed as markup.
        options: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
        self._stdout = Console(file=stdout, soft_wrap=True, **options)
        self._stderr = Console(file=sys.stderr, soft_wrap=True, **options)
        self._stage = ""
        self._bar: Progress | None = None

    def show_progress(self, event: ProgressEvent) -> None:
        """A terminal gets a progress bar, and a log gets one line for each stage."""
        if event.stage != self._stage:
            self.stop_progress()
            self._stage = event.stage
            if self._stderr.is_terminal:
                self._bar = _start_progress_bar(self._stderr, event)
            else:
                self._stderr.print(f"{event.stage}...")
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=event.completed, total=event.total)

    def stop_progress(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = None

    def print_report(self, report: cnnx.Report, is_written: bool = False) -> None:
        self.print_result(report.to_dict(), format_report(report, is_written))

    def print_error(self, message: str, document: dict[str, Any] | None = None) -> None:
        self.print_result((document or {}) | {"error": message}, ())
        self._stderr.print(Text.assemble(("Error: ", "bold red"), _escape_controls(message)))

    def print_result(self, document: dict[str, Any], lines: Iterable[tuple[str, str]]) -> None:
        self.stop_progress()
        if self._is_json:
            print(json.dumps(document, indent=2, allow_nan=False), file=self._stdout.file)
        self.print_lines(lines)

    def print_lines(self, lines: Iterable[tuple[str, str]]) -> None:
        self.stop_progress()
        for line, style in () if self._is_json else lines:
            self._stdout.print(_escape_controls(line), style=style)


def _start_progress_bar(console: Console, event: ProgressEvent) -> Progress:
    from rich import progress  # It is slow to import, and only a terminal needs it.

    columns = [progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)]
    if event.total is not None:
        columns += [progress.BarColumn(), progress.MofNCompleteColumn()]
        columns += [progress.TextColumn("ETA"), progress.TimeRemainingColumn()]
    bar = progress.Progress(*columns, console=console, transient=True)
    bar.add_task(event.stage, total=event.total)
    bar.start()
    return bar


def _escape_controls(text: str) -> str:
    """A name in a model file must not send control sequences to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


@contextmanager
def open_reporter(context: typer.Context) -> Iterator[tuple[Reporter, dict[str, Any]]]:
    """Yield a reporter and the API's keyword arguments; turn errors into exit statuses."""
    stdout, arguments = sys.stdout, dict(context.params)
    logging.disable(logging.CRITICAL)
    with freeze_existing_objects():  # On exit, the imported objects are in the oldest generation.
        gc.enable()
    # What a user's build() prints goes to stderr, so that stdout holds only the result.
    with (
        IS_COMMAND_LINE.set(True),
        suppress_native_stderr(),
        redirect_stdout(sys.stderr),
        warnings.catch_warnings(action="ignore"),
    ):
        reporter = Reporter(stdout, arguments.pop("json"))
        try:
            yield reporter, arguments | {"progress": reporter.show_progress}
        except cnnx.CnnxError as error:
            if not isinstance(error, cnnx.VerificationError):
                reporter.print_error(str(error))
                raise typer.Exit(EXIT_INVALID_INPUT) from error
            reporter.print_lines(format_report(error.report, has_verdict=False))
            reporter.print_error(str(error), error.report.to_dict())
            raise typer.Exit(EXIT_CHECK_FAILED) from error
        except MemoryError as error:
            reporter.print_error("Out of memory. Use a smaller --shape, or a larger machine.")
            raise typer.Exit(EXIT_INVALID_INPUT) from error
        except KeyboardInterrupt as error:
            reporter.print_error("Interrupted. No file was left partly written.")
            raise typer.Exit(EXIT_INTERRUPTED) from error
        finally:
            reporter.stop_progress()
            logging.disable(logging.NOTSET)
