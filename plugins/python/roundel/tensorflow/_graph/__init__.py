"""Builds and inspects graphs, and runs Python around the calls of traced functions."""
