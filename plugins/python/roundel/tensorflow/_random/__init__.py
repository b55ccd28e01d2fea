"""Makes TensorFlow's random numbers go on after an elastic reset."""
