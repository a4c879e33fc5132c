"""Export a Keras model that runs on JAX, PyTorch or another backend than TensorFlow."""
