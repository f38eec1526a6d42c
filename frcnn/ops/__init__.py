"""Tensor functions. None holds state or knows about a model."""
