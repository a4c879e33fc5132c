"""Load weights that are stored separately from their model."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError, summarize_error
from cnnx.file_io import read_file_header
from cnnx.sources.keras.archive_weights import has_legacy_group_names, normalize_group_names
from cnnx.sources.keras.file_formats import HDF5_MAGIC, ZIP_MAGIC

_KERNEL_COUNTS = {"Conv1D": 1, "Conv2D": 1, "Conv3D": 1, "Conv2DTranspose": 1, "ConvLSTM2D": 2}


@contextmanager
def _ensure_suffix(path: Path, suffix: str) -> Iterator[str]:
    """Yield an absolute path with `suffix`: Keras picks the format by suffix, and fetches URLs."""
    is_legacy_name = suffix != ".h5" or not path.name.endswith(".weights.h5")
    needs_renaming = suffix == ".weights.h5" and has_legacy_group_names(path)
    if path.name.endswith(suffix) and is_legacy_name and not needs_renaming:
        yield str(path.absolute())
        return
    with tempfile.TemporaryDirectory() as directory:
        copy_path = shutil.copyfile(path, Path(directory, f"model{suffix}"))
        if needs_renaming:
            normalize_group_names(copy_path)
        yield str(copy_path)


def load_weights(model: Any, path: Path) -> list[str]:
    """Load a file or a checkpoint into a Keras model or a `tf.Module`, and return notes."""
    header = read_file_header(path) if path.is_file() else b""
    try:
        if not header.startswith((HDF5_MAGIC, ZIP_MAGIC)):
            restored = tf.train.Checkpoint(model).read(str(path.absolute())).expect_partial()
            restored.assert_existing_objects_matched().assert_nontrivial_match()
            return []
        suffix = ".keras" if header.startswith(ZIP_MAGIC) else _detect_hdf5_suffix(path)
        with _ensure_suffix(path, suffix) as local_path:
            model.load_weights(local_path)
    except Exception as error:
        raise CnnxError(
            f"The weights in {path} do not match the model: {summarize_error(error)}\n"
            "Pass weights that were saved from this model with the same major version of Keras."
        ) from error
    return flip_theano_kernels(model, path) if header.startswith(HDF5_MAGIC) else []


def _detect_hdf5_suffix(path: Path) -> str:
    with h5py.File(path) as file:
        is_legacy = any(key.startswith("layer_names") for key in file.attrs)
        return ".h5" if is_legacy or "model_weights" in file else ".weights.h5"


def flip_theano_kernels(model: Any, path: Path) -> list[str]:
    """Flip kernels that Theano stored reversed. Only early Keras 2 did this on loading."""
    with h5py.File(path) as file:
        backend = file.attrs.get("backend")
    if backend not in ("theano", b"theano"):
        return []
    for layer in model._flatten_layers():
        for kernel in layer.weights[: _KERNEL_COUNTS.get(type(layer).__name__, 0)]:
            kernel.assign(np.flip(kernel.numpy(), tuple(range(len(kernel.shape) - 2))))
    return ["The weights come from Keras's Theano backend, so the kernels were flipped."]
