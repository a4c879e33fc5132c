"""Passes for the kernels and the NCHWc layout of onnxruntime's CPU provider."""
