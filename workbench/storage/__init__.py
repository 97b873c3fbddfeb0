"""Tensors plus JSON on disk: atomic writes, the cache and output folders. Nothing here knows our classes."""
