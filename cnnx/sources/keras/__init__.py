"""Load, check and trace Keras 2 and Keras 3 models."""
