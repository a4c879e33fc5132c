"""Load frozen graphs, checkpoints and SavedModels by tracing their GraphDef as a function."""
