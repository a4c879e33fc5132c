"""Passes for the kernels of onnxruntime's CUDA provider."""
