"""Run `cnnx run` on data at and above each documented limit, with memory and time capped."""

import gzip
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from PIL import Image

from cnnx.data.class_names import MAX_FILE_BYTES
from cnnx.data.delimited_text import MAX_LINE_CHARACTERS
from cnnx.data.file_backed_arrays import MAX_SAMPLE_BYTES
from tools.benchmark.process_metrics import measure_command

TIMEOUT_SECONDS = 120
_SAMPLE_VALUES = MAX_SAMPLE_BYTES // 4
# Pillow warns at MAX_IMAGE_PIXELS, and rejects twice that number.
_SIDE = int((2 * Image.MAX_IMAGE_PIXELS) ** 0.5)


class LimitCase(NamedTuple):
    shape: str  # The model's input.
    write: Callable[[Path], object]
    status: int = 0
    max_gib: float = 0.5
    flags: str = "data"


def _create_zeros_writer(*shape: int) -> Callable[[Path], object]:
    """Return a writer of a sparse file, which takes no disk space."""
    return lambda path: np.lib.format.open_memmap(path, "w+", "float32", shape)


def _create_text_writer(text: bytes, count: int) -> Callable[[Path], object]:
    return lambda path: path.write_bytes(text * count)


def _create_gzip_writer(count: int, stored_count: int) -> Callable[[Path], None]:
    def write_file(path: Path) -> None:
        with gzip.open(path, "wb", 1) as file:
            file.write(struct.pack(">4B2I", 0, 0, 8, 2, count, 10_000))
            for _ in range(stored_count // 100):
                file.write(bytes(1_000_000))

    return write_file


def _create_image_writer(side: int, mode: str) -> Callable[[Path], None]:
    return lambda path: Image.new(mode, (side, side)).save(path, "PNG", compress_level=1)


def _create_directory_writer(count: int) -> Callable[[Path], None]:
    def write_file(path: Path) -> None:
        path.mkdir()
        _create_image_writer(32, "RGB")(first := path / "first.png")
        for index in range(1, count):
            (path / f"{index}.png").write_bytes(first.read_bytes())

    return write_file


_PHOTOS, _NAMES = "data --pixel-scale 0..1", "ten.npy --classes data"
CASES = {
    "4 GB of samples, .npy": LimitCase("N, L", _create_zeros_writer(100_000, 10_000)),
    "1 GB of samples, gzipped": LimitCase("N, L", _create_gzip_writer(100_000, 100_000)),
    "a gzip that claims 40 TB": LimitCase("N, L", _create_gzip_writer(4 * 10**9, 100), 2),
    "a million rows of CSV": LimitCase("N, L", _create_text_writer(b"1.5,2.5,3.5,4.5\n", 10**6)),
    "20,000 images": LimitCase("N, 32, 32, 3", _create_directory_writer(20_000), flags=_PHOTOS),
    "one sample at the limit": LimitCase(
        "N, L", _create_zeros_writer(1, _SAMPLE_VALUES), max_gib=3
    ),
    "one sample above the limit": LimitCase("N, L", _create_zeros_writer(1, _SAMPLE_VALUES + 1), 2),
    "an image at the limit": LimitCase(
        "N, 32, 32, 3", _create_image_writer(_SIDE, "RGB"), 0, 2, _PHOTOS
    ),
    "an image above it": LimitCase(
        "N, 32, 32, 3", _create_image_writer(_SIDE + 1, "1"), 2, flags=_PHOTOS
    ),
    "a line at the limit": LimitCase(
        "N, L", _create_text_writer(b"1.5,", MAX_LINE_CHARACTERS // 4), max_gib=1
    ),
    "a line above the limit": LimitCase(
        "N, L", _create_text_writer(b"1.5,", MAX_LINE_CHARACTERS * 4), 2
    ),
    # Both are rejected: the first only after it is read, because it has more names than classes.
    "class names at the limit": LimitCase(
        "N, L", _create_text_writer(b"sea cow\n", MAX_FILE_BYTES // 8), 2, flags=_NAMES
    ),
    "class names above the limit": LimitCase(
        "N, L", _create_text_writer(b"sea cow\n", MAX_FILE_BYTES), 2, flags=_NAMES
    ),
}


def main() -> None:
    print("| Data | Cap, GiB | Peak, MB | Seconds (of CPU) | Result |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch)
            _save_model(directory / "model.onnx", case.shape)
            np.save(directory / "ten.npy", np.zeros((1, 10), "float32"))
            case.write(directory / "data")
            arguments = f"run model.onnx {case.flags} -o out.npz".split()
            cost = measure_command(arguments, directory, int(case.max_gib * 2**30), TIMEOUT_SECONDS)
        if cost.exit_code != case.status or "emory" in cost.stderr:
            raise SystemExit(f"{name}: exit status {cost.exit_code}\n{cost.stderr}")
        cells = f"{cost.peak_bytes / 1e6:.0f} | {cost.seconds:.1f} ({cost.cpu_seconds:.1f})"
        result = "rejected" if cost.exit_code else "ran"
        print(f"| {name} | {case.max_gib} | {cells} | {result} |", flush=True)


def _save_model(path: Path, shape: str) -> None:
    """Save a model of negligible cost, so that the measurements are those of the data loaders."""
    text = f"""<ir_version: 8, opset_import: ["" : 18]> main (float[{shape}] x) => (float[N, K] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] ten = {{10}}> {{
            part = Slice(x, zero, ten, one)
            rows = Flatten(part)
            y = Slice(rows, zero, ten, one)
        }}"""
    onnx.save(onnx.parser.parse_model(text), path)
