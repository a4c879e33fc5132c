"""Autotuning: rewrites that are applied only if a benchmark shows a speedup."""
