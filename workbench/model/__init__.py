"""Load, identify and tokenise, and all that knows how the two TransformerLens classes differ."""
