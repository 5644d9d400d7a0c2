"""Coupling flows for PyTorch, with fused Triton kernels."""

from fastflow import functional, masks, nets, scales
from fastflow.adapters import accelerate
from fastflow.backend import use_backend
from fastflow.flows.flow import Flow
from fastflow.flows.image import ImageFlow
from fastflow.flows.tabular import RealNVP, SplineFlow
from fastflow.layers.actnorm import ActNorm
from fastflow.layers.chain import Chain
from fastflow.layers.coupling import AffineCoupling, SplineCoupling
from fastflow.layers.dequantize import Dequantize
from fastflow.layers.linear import LULinear
from fastflow.layers.permute import Permute
from fastflow.layers.split import Split
from fastflow.layers.squeeze import Squeeze
from fastflow.metropolis import metropolis
from fastflow.training import DensityHistory, History, fit, fit_density

__all__ = [
    "ActNorm",
    "AffineCoupling",
    "Chain",
    "DensityHistory",
    "Dequantize",
    "Flow",
    "History",
    "ImageFlow",
    "LULinear",
    "Permute",
    "RealNVP",
    "SplineCoupling",
    "SplineFlow",
    "Split",
    "Squeeze",
    "accelerate",
    "fit",
    "fit_density",
    "functional",
    "masks",
    "metropolis",
    "nets",
    "scales",
    "use_backend",
]
