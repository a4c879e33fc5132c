"""Format the parts of a message: options, commands, lists and sizes."""

import re
import shlex
import sys
from collections.abc import Sequence
from contextvars import ContextVar

# The CLI sets this variable, so that messages name flags instead of keyword arguments.
IS_COMMAND_LINE = ContextVar("IS_COMMAND_LINE", default=False)


def format_option(keyword: str, value: object = None) -> str:
    """Return an option as the caller writes it: `--max-drop 5`, or `max_drop=5`."""
    if not IS_COMMAND_LINE.get():
        return f"`{keyword}`" if value is None else f"{keyword}={value!r}"
    flag = f"--{'no-' * (value is False)}{keyword.replace('_', '-')}"
    return flag if value is None or isinstance(value, bool) else f"{flag} {value}"


def quote_argument(argument: str) -> str:
    """Quote for both POSIX shells and cmd.exe if possible, and else for this platform's shell."""
    if re.fullmatch(r"[\w@+=:,./-]+", argument, re.ASCII):
        return argument
    if not re.search(r'["$`!%\\]', argument):
        return f'"{argument}"'
    if sys.platform != "win32":
        return shlex.quote(argument)
    # cmd.exe expands % inside quotes too, and the C runtime halves backslashes before a quote.
    escaped = re.sub(r'(\\+)(?=["%]|\Z)', r"\1\1", argument).replace('"', '""')
    return '"' + escaped.replace("%", '"^%"') + '"'


def format_list(names: Sequence[str], max_count: int = 6) -> str:
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_size(byte_count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= 0.9995 * scale:
            return f"{byte_count / scale:.3g} {unit}"
    return f"{byte_count} B"
