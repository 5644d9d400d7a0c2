"""`accelerate`, and a description of each other library's layers."""

from fastflow.adapters.report import Report
from fastflow.adapters.search import accelerate

__all__ = ["Report", "accelerate"]
