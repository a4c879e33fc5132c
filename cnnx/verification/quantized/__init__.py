"""Verify int8 and float16 files."""
