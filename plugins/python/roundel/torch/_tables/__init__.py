"""What the optimizers and the lookups share of a sharded table."""
