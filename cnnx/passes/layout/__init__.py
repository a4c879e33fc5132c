"""Propagate one memory layout through the graph.

Translation wraps every Conv and pool in Transposes. This pass treats a Transpose, Squeeze or
Unsqueeze as a view that relabels axes. Layout-agnostic ops run on the physical tensor, and data is
copied only where an op requires the layout of the source model.
"""
