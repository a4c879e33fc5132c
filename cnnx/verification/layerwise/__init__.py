"""Match the source's layer outputs to the file's values, and check each subgraph separately."""
