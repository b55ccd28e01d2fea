"""DistributedOptimizer: it reduces gradients during backward, and guards against drift."""
