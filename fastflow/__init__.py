"""Coupling flows for PyTorch, with fused Triton kernels."""

from fastflow import functional, masks, nets, scales
from fastflow.adapters import accelerate
from fastflow.backend import use_backend
from fastflow.flows.flow import Flow
from fastflow.flows.tabular import RealNVP, SplineFlow
from fastflow.layers.chain import Chain
from fastflow.layers.coupling import AffineCoupling, SplineCoupling

__all__ = [
    "AffineCoupling",
    "Chain",
    "Flow",
    "RealNVP",
    "SplineCoupling",
    "SplineFlow",
    "accelerate",
    "functional",
    "masks",
    "nets",
    "scales",
    "use_backend",
]
