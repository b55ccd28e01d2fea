"""Checks that the ranks hold the same variables and hyperparameters."""
