"""Provide the classes of tensorflow-model-optimization to a Keras 2 file that names them."""

import importlib
import json
import os
from contextlib import suppress
from types import ModuleType
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.formats import DetectedModel, ModelFormat

_QUANTIZATION_LAYERS = ("QuantizeLayer", "QuantizeWrapper", "QuantizeWrapperV2")
_LAYER_CLASSES = (*_QUANTIZATION_LAYERS, "QuantizeAnnotate", "PruneLowMagnitude", "ClusterWeights")
_LEGACY_KERAS_VARIABLE = "TF_USE_LEGACY_KERAS"


def load_optimization_classes(file: DetectedModel, custom: dict[str, Any]) -> dict[str, Any]:
    """Return the library's serializable classes, if `file` needs one that is not in `custom`."""
    text = json.dumps(file.keras_config) if file.keras_version.startswith("2") else ""
    names = [n for n in _LAYER_CLASSES if n not in custom and f'"class_name": "{n}"' in text]
    if not names:
        return {}
    try:
        tfmot = _import_library()
    except ImportError as error:
        raise CnnxError(
            f"{file.path} has a {names[0]} layer, which requires tensorflow-model-optimization: "
            f"{summarize_error(error)}\nInstall it with "
            "`pip install --no-deps tensorflow-model-optimization setuptools dm-tree attrs`."
        ) from error
    sparsity = tfmot.sparsity.keras
    classes = {c.__name__: c for c in (sparsity.ConstantSparsity, sparsity.PolynomialDecay)}
    scopes = [tfmot.quantization.keras.quantize_scope(), sparsity.prune_scope()]
    for scope in (*scopes, tfmot.clustering.keras.cluster_scope()):
        for objects in scope.custom_objects:
            classes |= objects
    for name in _QUANTIZATION_LAYERS if file.format is ModelFormat.KERAS_ARCHIVE else ():
        classes[name] = _support_archives(classes[name])
    return classes


def _support_archives(base: Any) -> type:
    """Return a subclass that loads from a `.keras` file, which the library's own class cannot."""

    class Subclass(base):
        def build_from_config(self, config: Any) -> None:
            """Do nothing: the first call builds the layer, and would duplicate its variables."""

        def build(self, input_shape: Any) -> None:
            # The file lists the wrapped layer's variables first, since it was already built.
            if (layer := getattr(self, "layer", None)) is not None and not layer.built:
                layer.build(input_shape)
                layer.built = True
            super().build(input_shape)

    Subclass.__name__ = base.__name__
    return Subclass


def _import_library() -> ModuleType:
    """Import the library, which would otherwise switch `tf.keras` to Keras 2 for the caller."""
    previous = os.environ.get(_LEGACY_KERAS_VARIABLE)
    _ = tf.keras.Model  # The first access selects the version.
    try:
        with suppress(ImportError):
            importlib.import_module("setuptools")  # It provides distutils to the library.
        return importlib.import_module("tensorflow_model_optimization")
    finally:
        os.environ.pop(_LEGACY_KERAS_VARIABLE, None)
        if previous is not None:
            os.environ[_LEGACY_KERAS_VARIABLE] = previous
