"""Add preprocessing and post-processing to a network, separate them again, and verify them."""
