"""Measure the verifier's detection rate on injected faults, and its false positive rate."""
