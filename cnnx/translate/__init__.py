"""Translate a traced source to unoptimized ONNX, with cnnx's handlers and a tf2onnx fallback."""

from cnnx.sources.tensorflow_import import import_tensorflow

import_tensorflow()

# ruff: noqa: E402
from cnnx.translate import handlers as _handlers  # noqa: F401  The import registers the handlers.
from cnnx.translate.registry import TfNode, Untranslatable, register_handler
from cnnx.translate.translator import Translation, translate_source

__all__ = ["TfNode", "Translation", "Untranslatable", "register_handler", "translate_source"]
