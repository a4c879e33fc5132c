"""Differential tests of every handler against TensorFlow, on boundary values and sizes."""
