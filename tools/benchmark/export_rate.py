"""Count the model files that cnnx and tf2onnx convert, with default options, to a file that runs.

DIRECTORY/cases.tsv has the columns `name`, `file` (relative to DIRECTORY) and `form`, which is a
key of `FORMAT_FLAGS`. Output values are not compared here: only cnnx verifies the file it writes.
"""

import csv
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.benchmark.tables import MarkdownTable

FORMAT_FLAGS = {
    "h5": "--keras",
    "keras": "--keras",
    "savedmodel": "--saved-model",
    "graphdef": "--graphdef",
    "tflite": "--tflite",
    "tfjs": "--tfjs",
}
CONVERTERS = ("cnnx", "tf2onnx")
SUCCESS = "ok"
MAX_MESSAGE_LENGTH = 200
_RUNNER = Path(__file__).with_name("synthetic_inference.py")
_NON_OUTPUT_OPS = {"Assert", "Const", "NoOp", "Placeholder", "PlaceholderWithDefault"}
_ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception|Fail|Invalid\w+|NotImplemented): .*", re.M)


def main(jobs: list[str], only: str | None, timeout: float) -> None:
    """Print one row for each case. `jobs` holds DIRECTORY, then optional case names."""
    if not jobs:
        sys.exit("Usage: python -m tools.benchmark export-rate DIRECTORY [NAME ...]")
    directory, *names = jobs
    cases = read_cases(Path(directory, "cases.tsv"), names)
    success_counts = dict.fromkeys([only] if only else CONVERTERS, 0)
    table = MarkdownTable("model", ["format", *success_counts], [])
    for case in cases:
        source = Path(directory, case["file"]).resolve()
        outcomes = {c: convert_and_run(c, source, case["form"], timeout) for c in success_counts}
        for converter, outcome in outcomes.items():
            success_counts[converter] += outcome == SUCCESS
        cells = [outcome.replace("|", r"\|") for outcome in outcomes.values()]
        table.add_row(case["name"], [case["form"], *cells], [])
    rates = [f"**{n} of {len(cases)} ({n / len(cases):.0%})**" for n in success_counts.values()]
    table.add_row("export rate", ["", *rates], [])


def read_cases(path: Path, names: list[str]) -> list[dict[str, str]]:
    """Return the rows of `path` that `names` selects, or all rows if `names` is empty."""
    if not path.is_file():
        sys.exit(f"{path} does not exist.")
    with path.open(encoding="utf-8", newline="") as file:
        cases = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    if not cases or not all(case.get(key) for case in cases for key in ("name", "file", "form")):
        sys.exit(f"{path} needs at least one row, with the columns name, file and form.")
    if unknown_names := set(names) - {case["name"] for case in cases}:
        sys.exit(f"{path} has no case named {', '.join(sorted(unknown_names))}.")
    for case in cases:
        if case["form"] not in FORMAT_FLAGS:
            sys.exit(f"{path}: form {case['form']!r} is not one of {', '.join(FORMAT_FLAGS)}.")
        if not (path.parent / case["file"]).exists():
            sys.exit(f"{path}: file {case['file']!r} does not exist.")
    return [case for case in cases if not names or case["name"] in names]


def convert_and_run(converter: str, source: Path, form: str, timeout: float) -> str:
    """Return `SUCCESS`, or the stage that failed and the first line of its error."""
    with tempfile.TemporaryDirectory() as output_directory:
        output = Path(output_directory, "model.onnx")
        if converter == "cnnx":
            arguments = ["-m", "cnnx", "export", source, "-o", output]
        else:
            arguments = ["-m", "tf2onnx.convert", FORMAT_FLAGS[form], source, "--output", output]
            arguments += find_graph_flags(source) if form == "graphdef" else []
        if error := run_python(arguments, timeout):
            return f"export failed: {error}"
        # -P keeps this directory, whose module names may shadow libraries, out of sys.path.
        if error := run_python(["-P", _RUNNER, output], timeout):
            return f"does not run: {error}"
    return SUCCESS


def find_graph_flags(source: Path) -> list[str]:
    """Return tf2onnx's --inputs (the placeholders) and --outputs (the nodes with no consumer)."""
    from tensorflow.core.framework.graph_pb2 import GraphDef

    nodes = GraphDef.FromString(source.read_bytes()).node
    consumed = {name.lstrip("^").split(":")[0] for node in nodes for name in node.input}
    inputs = [node for node in nodes if node.op == "Placeholder" and node.name in consumed]
    outputs = [n for n in nodes if n.name not in consumed and n.op not in _NON_OUTPUT_OPS]
    # The unused branch of a TF1 conditional ends in an Identity of a Switch, which is no result.
    switches = {node.name for node in nodes if node.op == "Switch"}
    outputs = [
        node
        for node in outputs
        if node.op != "Switch"
        and not (node.op == "Identity" and node.input[0].split(":")[0] in switches)
    ]
    return [
        f"{flag}={','.join(f'{node.name}:0' for node in selection)}"
        for flag, selection in (("--inputs", inputs), ("--outputs", outputs))
    ]


def run_python(arguments: list[str | Path], timeout: float) -> str | None:
    """Run Python with `arguments`. Return the first line of its error, or None on success."""
    try:
        result = subprocess.run(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return f"timeout after {timeout:g} s"
    if result.returncode == 0:
        return None
    if result.returncode < 0:
        return f"terminated by signal {-result.returncode}"
    # Logs and chained exceptions precede the final traceback.
    text = result.stderr.rpartition("Traceback (most recent call last):")[2]
    lines = _ERROR_LINE.findall(text) or text.strip().splitlines()[-1:]
    return lines[0][:MAX_MESSAGE_LENGTH] if lines else f"exit code {result.returncode}"
