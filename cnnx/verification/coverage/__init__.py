"""Derive the inputs that random samples miss from the graphs, and count what they cover."""
