"""Roundel as a back end of torch.distributed."""
