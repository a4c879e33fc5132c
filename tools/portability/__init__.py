"""Check the files of the portable target in other runtimes."""
