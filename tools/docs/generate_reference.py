"""Write docs/reference.md from the commands' help and the API's docstrings.

python -m tools.docs.generate_reference
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import typer

import cnnx
from cnnx.api.bench import Benchmark, Timing
from cnnx.api.inspect import Inspection
from cnnx.cli import app
from cnnx.data.results import Results
from cnnx.evaluation.results import ClassMetrics, Example, ModelEvaluation
from cnnx.verification.quantized.accuracy_metrics import Drop
from cnnx.verification.report.results import Check, Coverage, InputCoverage
from tools.docs.code_blocks import ROOT

PAGE_PATH = ROOT / "docs" / "reference.md"
_WIDTH = 96
_RESULTS = (Check, Coverage, InputCoverage, Drop, Results, Inspection, Benchmark, Timing)
_RESULTS += (ModelEvaluation, ClassMetrics, Example)
_HEADER = """\
# Command line and API reference

`python -m tools.docs.generate_reference` generates this page from the code.

## Command line

Every command takes `-h`, and `--json`, which prints one document on stdout, also for an error.
Progress and error messages go to stderr. `cnnx --version` prints `cnnx.__version__`.
"""
_API = """\
## Python API

The keyword arguments have the names of the flags. `data` is a path, an array, a list or dict of
arrays with samples on the first axis, or an iterable of batches ([formats](deploying.md#data)).
Invalid or unsupported input raises a `cnnx.CnnxError`.

`progress` is called with a string that names each stage. That string also has the attributes
`stage`, `completed` and `total`; `total` is None for a stage without a step count.
"""


def render_page() -> str:
    group: Any = typer.main.get_command(app)
    parts = [_HEADER, f"{group.epilog}\n"]
    parts += ["\n".join(_format_command(name, command)) for name, command in group.commands.items()]
    members = {f"cnnx.{name}": getattr(cnnx, name) for name in cnnx.__all__}
    del members["cnnx.reference"]
    members["cnnx.reference.run"] = cnnx.reference.run
    ordered = sorted(members.items(), key=lambda item: inspect.isclass(item[1]))
    parts += [_API, *("\n".join(_format_member(name, member)) for name, member in ordered)]
    parts += ["[The reference executor](reference-executor.md) has the rest of `cnnx.reference`.\n"]
    parts += [
        "## Returned objects\n",
        *("\n".join(_format_member(c.__name__, c)) for c in _RESULTS),
    ]
    return "\n".join(parts)


def _format_command(name: str, command: Any) -> Iterator[str]:
    context = typer.Context(command, info_name=name)
    yield from (f"### cnnx {name}", "", command.help, "", "| Argument | Meaning |", "|---|---|")
    for parameter in command.params:
        if parameter.name != "json" and (record := parameter.get_help_record(context)):
            flag, meaning = (" ".join(text.split()).replace("|", r"\|") for text in record)
            if parameter.param_type_name == "argument":
                flag = flag.partition(" <")[0]  # The Python type means nothing in a shell.
            yield f"| `{flag}` | {meaning.replace('<', '&lt;')} |"
    yield ""


def _format_member(name: str, member: Any) -> Iterator[str]:
    yield from (f"### {name}", "")
    is_result = dataclasses.is_dataclass(member)
    is_error = inspect.isclass(member) and issubclass(member, Exception)
    if not is_result and not is_error:
        yield from ("```py", _format_signature(name, member), "```", "")
    text = inspect.cleandoc(member.__doc__ or "")
    if text and not text.startswith(f"{member.__name__}("):  # A dataclass generates one.
        yield from (re.sub(r"^(`[^:\n]+`:)", r"- \1", text, flags=re.M), "")
    if inspect.isclass(member) and (items := list(_format_attributes(member))):
        yield from (*items, "")


def _format_attributes(owner: type) -> Iterator[str]:
    for name, member in vars(owner).items():
        if not name.startswith("_") and (
            isinstance(member, property) or inspect.isfunction(member)
        ):
            label = name if isinstance(member, property) else _format_signature(name, member)
            text = " ".join((member.__doc__ or "").split())
            yield f"- `{label}`" + (f": {text}" if text else "")


def _format_signature(name: str, function: Any) -> str:
    """Return the signature of `function`, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    unannotated = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    text = re.sub(
        r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", f"{name}{inspect.Signature(unannotated)}"
    )
    return textwrap.fill(text, _WIDTH, subsequent_indent=" " * 4)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
