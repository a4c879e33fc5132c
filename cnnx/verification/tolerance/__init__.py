"""Estimate the rounding error, and compare outputs against it."""
