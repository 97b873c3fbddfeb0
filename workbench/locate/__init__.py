"""Where a concept lives: causal maps, patching, detectors and explanations."""
