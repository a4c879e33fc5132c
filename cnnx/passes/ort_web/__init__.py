"""Passes for the WebAssembly kernels of onnxruntime-web."""
