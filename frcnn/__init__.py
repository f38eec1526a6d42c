"""Faster R-CNN on padded, batched tensors."""

__version__ = "0.1.0"
