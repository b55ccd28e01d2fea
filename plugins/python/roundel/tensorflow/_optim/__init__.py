"""DistributedOptimizer and DistributedGradientTape."""
