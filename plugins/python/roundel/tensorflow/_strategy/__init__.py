"""`MirroredStrategy`: a `tf.distribute.Strategy` with one replica in each process."""
