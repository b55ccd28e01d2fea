"""The guard against drift: it checks that the ranks' variables stay the same."""
