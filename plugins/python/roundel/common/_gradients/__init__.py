"""What all adapters share about gradients."""
