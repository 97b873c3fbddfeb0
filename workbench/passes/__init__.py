"""All that runs a model: the plain and the shared-prefix passes, capture and generation."""
