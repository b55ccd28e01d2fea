"""What roundel.keras needs of TensorFlow, PyTorch and JAX. `active` picks one."""
