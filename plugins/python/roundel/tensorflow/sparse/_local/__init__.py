"""Copies of models, with stock layers and operators in place of their sharded tables."""
