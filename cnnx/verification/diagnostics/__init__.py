"""Find the cause of a mismatch."""
