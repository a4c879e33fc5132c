"""Format an export as a shell command in the CLI, or as a `cnnx.export` call in Python."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from cnnx.messages import IS_COMMAND_LINE, format_option, quote_argument


def format_export_command(path: str | None, keywords: Mapping[str, Any]) -> str:
    if not IS_COMMAND_LINE.get():
        source = "model, output" if path is None else repr(path)
        options = (format_option(keyword, value) for keyword, value in keywords.items())
        return f"cnnx.export({', '.join([source, *options])})"
    flags = (argument for item in keywords.items() for argument in _format_flags(*item))
    return " ".join(map(quote_argument, ["cnnx", "export", str(path), *flags]))


def _format_flags(keyword: str, value: Any) -> Iterator[str]:
    flag = format_option(keyword)
    if keyword == "shape":
        for name, shape in value.items():
            sizes = ",".join("?" if size is None else str(size) for size in shape)
            yield from (flag, f"{name}={sizes}" if name else sizes)
    elif keyword == "set":
        for name, constant in value.items():
            yield from (flag, f"{name}={json.dumps(constant)}")
    elif value is True:
        yield flag
    else:
        yield from (flag, value if isinstance(value, str) else ",".join(value))
