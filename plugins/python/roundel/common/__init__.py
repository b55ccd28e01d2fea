"""What all framework adapters share. Only `roundel.common.exceptions` is public."""
