"""Passes that reorder nodes to do less arithmetic, on any target."""
