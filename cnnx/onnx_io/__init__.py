"""Load, serialize and atomically write ONNX files."""
