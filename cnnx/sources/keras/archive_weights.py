"""Rename the HDF5 groups that earlier versions wrote in `.keras` and `.weights.h5` files."""

import re
from collections import Counter
from typing import Any

import h5py

from cnnx.file_io import PathLike

_KERAS_2_13_CONTAINER = "_layer_checkpoint_dependencies"


def has_legacy_group_names(path: PathLike) -> bool:
    with h5py.File(path) as file:
        return any("\\" in name or name == _KERAS_2_13_CONTAINER for name in file)


def normalize_group_names(path: PathLike) -> None:
    with h5py.File(path, "r+") as file:
        # On Windows, Keras joined the path components with backslashes.
        for name in [name for name in file if "\\" in name]:
            target = file.require_group(name.replace("\\", "/"))
            for member in list(file[name]):
                file.move(f"{name}/{member}", f"{target.name}/{member}")
            del file[name]
        containers: list[str] = []
        file.visit(lambda n: containers.append(n) if n.endswith(_KERAS_2_13_CONTAINER) else None)
        for name in sorted(containers, key=len, reverse=True):  # Nested models come first.
            _renumber_layers(file, name, name.removesuffix(_KERAS_2_13_CONTAINER) + "layers")


def _renumber_layers(file: Any, container: str, target: str) -> None:
    """Move `dense`, `dense_2` to `dense`, `dense_1`: a layer with weights was counted twice."""
    counts: Counter[str] = Counter()
    for class_name, _, name in sorted((*_split_index(name), name) for name in file[container]):
        suffix = f"_{counts[class_name]}" if counts[class_name] else ""
        file.move(f"{container}/{name}", f"{target}/{class_name}{suffix}")
        counts[class_name] += 1
    del file[container]


def _split_index(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_(\d+)", name)
    return (match[1], int(match[2])) if match else (name, 0)
