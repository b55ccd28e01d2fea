"""Copies variables, models and optimizers from one rank to the others."""
