"""Passes for onnxruntime's graph optimizer, on any provider."""
