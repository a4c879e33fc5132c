"""Measure the false-positive rate of verification on architectures from other libraries."""
