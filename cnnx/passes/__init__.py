"""Passes that rewrite ONNX into faster ONNX with the same results, up to rounding."""
