"""The public API, with one module per command. Each command writes its output atomically."""
