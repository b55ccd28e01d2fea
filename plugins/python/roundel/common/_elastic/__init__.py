"""Elastic training, apart from what a framework's objects need."""
