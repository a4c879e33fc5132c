"""Measure the accuracy of models on labeled samples, and their agreement."""
