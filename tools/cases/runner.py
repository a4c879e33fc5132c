"""Run cases from the command line, and report the failures."""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

import cnnx
from tools.cases.compare import compare_with_source


def create_parser(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("--verify", action="store_true", help="also run cnnx's own verification")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIRECTORY",
        help="save the models here, for tools/check_runtime_compatibility.py",
    )
    return parser


def run_cases(cases: Mapping[str, Callable], options: argparse.Namespace) -> None:
    """Run `cases` and exit with status 1 if any fails.

    Each case returns a source, its inputs and optionally a description.
    """
    warnings.simplefilter("ignore")  # Keras warns about some unusual random networks.
    tf.get_logger().setLevel("ERROR")
    failed = []
    for name, build in cases.items():
        source, inputs, *description = build()
        try:
            comparison = compare_with_source(source, inputs)
            if options.keep:
                save_case(options.keep / name, comparison.model_bytes, *comparison.runs[0])
            if options.verify:
                with tempfile.TemporaryDirectory() as directory:
                    cnnx.export(source, Path(directory, "model.onnx"), data=comparison.runs[0][0])
        except Exception as error:
            failed.append(name)
            reason = " ".join(str(error).split())
            print(
                f"{name}: {type(error).__name__}: {reason}", *description, "", sep="\n", flush=True
            )
    print(f"{len(cases) - len(failed)} of {len(cases)} agree. Failed: {' '.join(failed) or 'none'}")
    sys.exit(bool(failed))


def save_case(stem: Path, content: bytes, feeds: dict[str, np.ndarray], results: list) -> None:
    """Write `content` to `stem`.onnx, and `results` (in order) and `feeds` to `stem`.npz."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.onnx").write_bytes(content)
    np.savez(f"{stem}.npz", *results, **feeds)
