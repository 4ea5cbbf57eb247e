"""Trainable 8-bit weights: their bytes, the tensor that holds them, and its operations."""
