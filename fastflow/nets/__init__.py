"""The default conditioners. Each starts with an output of zero: its coupling is the identity."""

from fastflow.nets.conv import ConvNet
from fastflow.nets.mlp import MLP

__all__ = ["MLP", "ConvNet"]
