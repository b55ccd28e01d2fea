"""Calls Roundel's XLA handlers from a function with jit_compile=True."""
