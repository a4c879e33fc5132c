"""Run the float and int8 files of the zoo in OpenCV, in OpenVINO and on an emulated aarch64.

python -m tools.portability [NETWORK...] [--runtime NAME]...

It requires uv, and for aarch64 also micromamba and qemu-user. A cell is the relative error against
the float file in onnxruntime on this machine.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import cnnx
from tools.benchmark.tables import MarkdownTable
from tools.portability.runtimes import RUNTIMES

_FLOAT_TOLERANCE = 1e-4
# Runtimes round ties differently, so an int8 error is compared with onnxruntime's in magnitude.
_INT8_ERROR_FACTOR = 2


def check_files(paths: list[Path], x: np.ndarray, commands: list[list[object]]) -> list[list[str]]:
    """Return one row for each of `paths`, of which the first is the float file."""

    def measure_error(actual: np.ndarray) -> float:
        difference = actual.reshape(expected.shape) - expected
        return float(np.linalg.norm(difference) / np.linalg.norm(expected))

    sessions = list(map(cnnx.Session, paths))
    outputs = [next(iter(s.run({s.inputs[0].name: x}).values())) for s in sessions]
    expected, rows = outputs[0], []
    input_path, output_path = (paths[0].with_name(name) for name in ("x.npy", "y.npy"))
    np.save(input_path, x)
    for path, output in zip(paths, outputs, strict=True):
        own_error = measure_error(output)
        rows.append([f"{own_error:.0e}" if own_error else ""])
        for command in commands:
            arguments = [*command, path, input_path, output_path]
            if (process := subprocess.run(arguments, capture_output=True, text=True)).returncode:
                print(process.stderr.strip()[-600:], file=sys.stderr)
                rows[-1].append("FAILS")
                continue
            error = measure_error(np.load(output_path))
            is_close = error <= _FLOAT_TOLERANCE + _INT8_ERROR_FACTOR * own_error
            rows[-1].append(f"{error:.0e}" + " WRONG" * (not is_close))
    return rows


def main() -> None:
    from tools.model_zoo import networks

    parser = argparse.ArgumentParser(prog="python -m tools.portability", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(networks.ZOO))
    parser.add_argument("--runtime", action="append", choices=RUNTIMES, help="default: all")
    options = parser.parse_args()
    commands = {name: RUNTIMES[name]() for name in options.runtime or RUNTIMES}
    table, cells = MarkdownTable("File", ["onnxruntime", *commands], []), []
    for name in options.names:
        model, _ = networks.build_network(name)
        (samples,) = networks.generate_inputs(model, batch_size=4)
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, f"{precision}.onnx") for precision in ("float", "int8")]
            cnnx.export(model, paths[0], target="portable")
            cnnx.quantize(*paths, samples, max_drop=100)
            rows = check_files(paths, samples[:1], list(commands.values()))
        for path, row in zip(paths, rows, strict=True):
            table.add_row(f"{name}, {path.stem}", row, [])
            cells += row
    sys.exit(any(cell.endswith(("FAILS", "WRONG")) for cell in cells))


if __name__ == "__main__":
    main()
