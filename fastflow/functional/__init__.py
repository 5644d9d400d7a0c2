"""The coupling operations, for people who write their own layers."""

from fastflow.functional.affine import affine_coupling
from fastflow.functional.spline import spline_coupling

__all__ = ["affine_coupling", "spline_coupling"]
