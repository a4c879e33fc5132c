"""The benchmark networks."""
