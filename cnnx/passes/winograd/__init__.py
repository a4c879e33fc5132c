"""Winograd convolution in standard ops."""
