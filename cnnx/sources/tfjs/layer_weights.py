"""Assign the weights of a TensorFlow.js manifest to the variables of a Keras model."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py

from cnnx.errors import CnnxError
from cnnx.messages import format_list
from cnnx.sources.keras.weights import load_weights
from cnnx.sources.tfjs.manifest import Weight

# A model that was converted from a .keras file has the HDF5 paths of that file as weight names.
_HDF5_PATH = re.compile(r"(.+/)?vars/\d+")


def assign_weights(model: Any, weights: Mapping[str, Weight]) -> None:
    if weights and all(map(_HDF5_PATH.fullmatch, weights)):
        _assign_by_hdf5_path(model, weights)
    else:
        _assign_by_name(model, weights)


def _assign_by_hdf5_path(model: Any, weights: Mapping[str, Weight]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.weights.h5")
        with h5py.File(path, "w") as file:
            file.create_group("vars")  # Keras 2 requires the model's own group, even if empty.
            for name, weight in weights.items():
                file[name.replace("\\", "/")] = weight.dequantize()
        try:
            load_weights(model, path)
        except CnnxError as error:  # Its message names the temporary file.
            raise ValueError("its weights do not match its layers") from error


def _assign_by_name(model: Any, weights: Mapping[str, Weight]) -> None:
    """Match names by their layer and last component; the other scopes depend on the writer."""
    unassigned = defaultdict(list)
    for name in weights:
        unassigned[_get_base_name(name)].append(name)
    assigned_ids = set()
    for layer_name, scopes, variable in _iterate_variables(model, model.name, ()):
        if id(variable) in assigned_ids:
            continue
        assigned_ids.add(id(variable))
        label = f"{layer_name}/{_get_base_name(variable.name)}"
        names = unassigned[_get_base_name(variable.name)]
        name = _select_name(names, layer_name, scopes, label)
        names.remove(name)
        if weights[name].spec.shape != tuple(variable.shape):
            shapes = f"{weights[name].spec.shape}, but its layer needs {tuple(variable.shape)}"
            raise ValueError(f"weight {name!r} has the shape {shapes}")
        variable.assign(weights[name].dequantize())
    if unused_names := [name for names in unassigned.values() for name in names]:
        raise ValueError(f"no layer has the weights {format_list(unused_names)}")


def _select_name(names: list[str], layer_name: str, scopes: tuple[str, ...], label: str) -> str:
    """Return the name with the most scopes in common. Cells of one layer match in their order."""
    components = set("/".join(scopes).split("/"))
    scores = {}
    for name in (name for name in names if f"/{layer_name}/" in f"/{name}"):
        name_scopes = set(name.split("/")[:-1])
        scores[name] = len(name_scopes & components), -len(name_scopes - components)
    if not scores:
        raise ValueError(f"its weights manifest has no weight {label!r}")
    best_names = [name for name, score in scores.items() if score == max(scores.values())]
    if len({f"/{name}".partition(f"/{layer_name}/")[0] for name in best_names}) > 1:
        raise ValueError(f"the weight {label!r} may be any of {format_list(best_names)}")
    return best_names[0]


def _iterate_variables(
    layer: Any, layer_name: str, scopes: tuple[str, ...]
) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """Yield each variable with the innermost layer of a model that has it, and all its scopes."""
    scopes, is_model = (*scopes, layer.name), hasattr(layer, "get_layer")
    for child in layer._flatten_layers(include_self=False, recursive=False):
        yield from _iterate_variables(child, child.name if is_model else layer_name, scopes)
    if not is_model:  # The caller skips the variables that a child already yielded.
        yield from ((layer_name, scopes, variable) for variable in layer.weights)


def _get_base_name(name: str) -> str:
    return name.rpartition("/")[2].removesuffix(":0")
