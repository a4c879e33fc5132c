"""Compare the outputs of the source model, the reference executor and onnxruntime."""
