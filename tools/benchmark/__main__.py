"""Run a benchmark. Every table is Markdown, and every ratio comes from interleaved runs."""

import argparse
import importlib
import inspect
import os
import pkgutil
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

# The function and the description of each table. A function receives the options that it declares.
TABLES = {
    "files": ("inference_latency:main", "latency of default and tuned files, and of baselines"),
    "passes": ("passes:main", "match counts of each rule, and the speedup that it contributes"),
    "pytorch": ("pytorch:main", "latency of PyTorch's exports before and after cnnx optimize"),
    "cuda": ("cuda:main", "GPU latency of default and fp16 files, and of Keras's export"),
    "web": ("web:main", "latency in Chromium of web files, Keras's export and LiteRT.js"),
    "portable": ("portable:main", "latency of portable files without the NCHWc layout"),
    "quantize": ("quantize:main", "latency of int8 files, and of quantize_static, LiteRT, NNCF"),
    "throughput": ("throughput:main", "images per second of cnnx.run on JPEGs, and of baselines"),
    "export": ("export:main", "time and memory of cnnx.export and of Keras's export"),
    "export-rate": ("export_rate:main", "files of DIRECTORY that cnnx and tf2onnx convert"),
    "depth": ("export:measure_depth_scaling", "time of cnnx.export at ten times the depth"),
    "verify": ("verify:main", "time and memory of cnnx.verify on ResNet-50"),
    "preprocessing": ("preprocessing:main", "cost of a file's processing steps on MobileNetV2"),
    "startup": ("startup:main", "startup time of a command, and overhead of Session.run"),
    "commands": ("commands:main", "every command, on small and large jobs"),
    "functions": ("commands:measure_functions", "every API function, on the same jobs"),
    "limits": ("limits:main", "data at and above each limit, with memory and time capped"),
    "reference": ("reference:main", "the reference executor and onnx.reference"),
    "reference-small": (
        "reference:measure_small_networks",
        "the same on 1-D networks and decoders",
    ),
    "large-input": ("reference:measure_large_input", "its memory on a 2048x2048 U-Net input"),
}


def main() -> None:
    listing = "\n".join(f"  {name:<16} {description}" for name, (_, description) in TABLES.items())
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmark",
        description=f"{__doc__}\n\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("table", choices=TABLES)
    parser.add_argument(
        "names",
        nargs="*",
        help="networks of tools/model_zoo/networks.py; default: the zoo. "
        "For export-rate: DIRECTORY, then names in DIRECTORY/cases.tsv",
    )
    parser.add_argument("--held-out", action="store_true", help="the held-out networks instead")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--photos", type=Path, help="throughput: a directory of photographs")
    parser.add_argument("--tune", action="store_true", help="throughput: run tuned files")
    parser.add_argument("--only", choices=["cnnx", "tf2onnx"], help="export-rate: one converter")
    parser.add_argument(
        "--timeout", type=float, default=600, help="export-rate: seconds for each subprocess"
    )
    options = parser.parse_intermixed_args()
    table = pkgutil.resolve_name(f"tools.benchmark.{TABLES[options.table][0]}")
    parameters = inspect.signature(table).parameters
    if "names" in parameters and not options.names:
        zoo = importlib.import_module("tools.model_zoo.networks")
        options.names = list(zoo.HELD_OUT if options.held_out else zoo.ZOO)
    arguments = {**vars(options), "jobs": options.names}
    table(**{name: value for name, value in arguments.items() if name in parameters})


if __name__ == "__main__":
    main()
