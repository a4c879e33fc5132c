"""Detect a model's format by its content, and load it as a `Source`."""

from cnnx.sources.loader import detect_model, load_source

__all__ = ["detect_model", "load_source"]
