"""Read TensorFlow.js layers models and graph models."""
