"""Both public operations behind one interface, and their comparison with the float64 formula."""

from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import fastflow as ff


@dataclass(frozen=True)
class Operation:
    function: object
    last: tuple  # each parameter's dimensions behind x's

    def __call__(self, x, *parameters, keep=None, **options):
        return self.function(x, *parameters, keep, **options)

    def inputs(self, *shape, dtype=torch.float64):
        """x and its parameters: on every device, the numbers that the seed gives on a CPU."""
        x, *parameters = (torch.randn(shape + last, device="cpu") for last in ((), *self.last))
        return [t.to(torch.get_default_device(), dtype) for t in (2 * x, *parameters)]


def spline(bins):
    return Operation(ff.functional.spline_coupling, ((bins,), (bins,), (bins - 1,)))


AFFINE = Operation(ff.functional.affine_coupling, ((), ()))
both_operations = pytest.mark.parametrize("op", [AFFINE, spline(3)], ids=["affine", "spline"])
both_directions = pytest.mark.parametrize("inverse", [False, True], ids=["forward", "inverse"])


def results(op, inputs, **options):
    """The output, the logdet and every input's gradient, under fixed incoming gradients."""
    inputs = [t.detach().requires_grad_() for t in inputs]
    outputs = op(*inputs, **options)
    incoming = [(torch.arange(t.numel()) % 7 / 4 - 0.625).view(t.shape).to(t) for t in outputs]
    return [*(t.detach() for t in outputs), *torch.autograd.grad(outputs, inputs, incoming)]


def expected(op, inputs, **options):
    """`results` from the formula, on contiguous float64 copies."""
    with ff.use_backend("torch"):
        return results(op, [t.double().contiguous() for t in inputs], **options)


def assert_matches_formula(op, inputs, tolerance=1e-10, **options):
    actual = results(op, inputs, **options)
    wanted = expected(op, inputs, **options)
    assert_close(actual, wanted, rtol=tolerance, atol=tolerance, check_dtype=False)
    return actual
