"""The toy model, whose answer is known."""
