"""Quantize a float model to int8 or float16, subject to an accuracy budget and a latency check."""
