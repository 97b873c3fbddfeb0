"""The first release's name for `stack.py`."""

from workbench.passes.stack import Stack as Llama

__all__ = ["Llama"]
