"""Experiments on any method: folds, sweeps, the audit and transfer."""
