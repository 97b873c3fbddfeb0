"""The two papers' own tables and claims."""
