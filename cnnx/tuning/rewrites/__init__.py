"""Rewrites that are profitable only on some shapes and machines."""
