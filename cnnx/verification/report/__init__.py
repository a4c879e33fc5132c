"""The results of a verification, and the files that present them."""
