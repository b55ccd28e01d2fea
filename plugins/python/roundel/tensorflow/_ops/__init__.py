"""The collectives on tensors and their gradients, down to the native ops."""
