"""Corrupt valid model files at random, and check that each is accepted or raises a short CnnxError.

Usage: python -m tools.fuzz_model_files [--count N] [--seed N] [--export] FILE...
Without --export, only format detection runs, which does not import TensorFlow.
"""

import argparse
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import cnnx
from cnnx.sources.format_detection import detect_format

_MAX_MESSAGE_LINES = 12
_BOUNDARY_BYTES = (0x00, 0x01, 0x7F, 0x80, 0xFF)


def mutate_bytes(content: bytes, rng: np.random.Generator) -> bytes:
    """Mutate `content`. Half of the edits are near its start or end, where file headers are."""
    data = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        if not data:
            break
        margin = int(rng.integers(min(len(data), 256)))
        offset = int(rng.choice([margin, len(data) - 1 - margin, *rng.integers(len(data), size=2)]))
        length = int(rng.choice([1, 4, 64]))
        match rng.integers(8):
            case 0:
                del data[offset:]
            case 1:
                del data[offset : offset + length]
            case 2:
                data[offset:offset] = rng.bytes(length)
            case 3 | 4:
                data[offset] = rng.choice(_BOUNDARY_BYTES)
            case _:
                data[offset] ^= 1 << int(rng.integers(8))
    return bytes(data)


def fuzz_model_file(
    path: Path, action: Callable[[Path], object], mutation_count: int, seed: int = 0
) -> Iterator[str]:
    """Corrupt a file in `path`'s directory, yield the outcome of `action`, and restore the file."""
    files = sorted(file for file in path.parent.rglob("*") if file.is_file())
    for mutation_seed in range(seed, seed + mutation_count):
        rng = np.random.default_rng(mutation_seed)
        file = files[rng.integers(len(files))]
        content = file.read_bytes()
        file.write_bytes(mutate_bytes(content, rng))
        try:
            action(path)
            yield "accepted"
        except cnnx.CnnxError as error:
            is_short = str(error).count("\n") < _MAX_MESSAGE_LINES
            yield "rejected" if is_short else f"seed {mutation_seed}, {file.name}: {error}"
        except Exception:
            yield f"seed {mutation_seed}, {file.name}: {traceback.format_exc(-4)}"
        finally:
            file.write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="models, each in its own directory")
    parser.add_argument("--count", type=int, default=1000, help="mutations of each model")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--export", action="store_true", help="run a full export of each mutation")
    options = parser.parse_args()
    failure_count = 0
    for path in options.files:
        with tempfile.TemporaryDirectory() as directory:
            ignored = shutil.ignore_patterns("*.npz", "LICENSE")
            copy = shutil.copytree(path.parent, Path(directory, "in"), ignore=ignored) / path.name

            def export_model(source: Path, output: Path = Path(directory, "out.onnx")) -> None:
                cnnx.export(source, output)

            action = export_model if options.export else detect_format
            outcomes = Counter(fuzz_model_file(copy, action, options.count, options.seed))
        accepted, rejected = outcomes.pop("accepted", 0), outcomes.pop("rejected", 0)
        print(*outcomes, f"{path}: {accepted} accepted, {rejected} rejected", sep="\n", flush=True)
        failure_count += len(outcomes)
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
