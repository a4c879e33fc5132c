"""Benchmarks and generators; run them from the repository root with `python -m tools.NAME`."""

import cnnx  # noqa: F401  cnnx sets variables that onnxruntime and TensorFlow read at import.
