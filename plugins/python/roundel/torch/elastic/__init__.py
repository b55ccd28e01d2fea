"""Elastic training for PyTorch."""

from roundel.common._elastic.run import run
from roundel.torch.elastic._sampler import ElasticSampler
from roundel.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]
