"""Passes that remove redundant nodes, on any target."""
