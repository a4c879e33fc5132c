"""Turn the variables that a source assigns at inference into inputs and outputs."""
