"""The collectives on tensors, from the public functions down to the engine."""
