"""Passes that replace several nodes with one, on any target."""
