import math

import pytest
import torch
from torch.testing import assert_close

import fastflow as ff
from fastflow.functional.coupling import couple
from fastflow.functional.spline import Spline
from tests.functional.operations import (
    assert_matches_formula,
    both_directions,
    expected,
    results,
    spline,
)

pytestmark = pytest.mark.usefixtures("backend")

EPS = torch.finfo(torch.float32).eps


def knots(raw, bound=5.0):
    """Every edge of the default parametrisation, in float64."""
    shares = 1e-3 + (1 - 1e-3 * raw.shape[-1]) * raw.double().softmax(-1)
    return torch.nn.functional.pad(shares.cumsum(-1), (1, 0)) * 2 * bound - bound


def parametrised(transform, inverse):
    def op(x, *parts):
        return couple(transform, x, [part.movedim(-1, 0) for part in parts], None, inverse, 0)

    return op


@pytest.mark.parametrize("bins", [2, 5, 8, 10, 17, 64])
@both_directions
def test_any_number_of_bins(bins, inverse):
    assert_matches_formula(spline(bins), spline(bins).inputs(8, 8), inverse=inverse, bound=3.3)


@both_directions
def test_zeros_are_the_identity(inverse):
    x, *parameters = spline(8).inputs(10, 10)
    y, logdet = spline(8)(x, *map(torch.zeros_like, parameters), inverse=inverse)
    assert_close((y, logdet), (x, torch.zeros_like(logdet)), rtol=0, atol=1e-12)


@pytest.mark.parametrize("tails", [True, False], ids=["linear tails", "no tails"])
@both_directions
def test_matches_nflows(tails, inverse):
    splines = pytest.importorskip("nflows.transforms.splines")
    x, widths, heights, _ = spline(6).inputs(200)
    if tails:
        ours = Spline(6, -3.0, 3.0, gain=0.25, slope_shift=0.0)
        function, options = splines.unconstrained_rational_quadratic_spline, {"tail_bound": 3.0}
    else:
        ours = Spline(6, 0.0, 1.0, gain=0.25, slope_shift=0.0, free_ends=True)
        x, function, options = x.sigmoid(), splines.rational_quadratic_spline, {}

    def theirs(x, widths, heights, slopes):
        return function(x, widths / 4, heights / 4, slopes, inverse=inverse, **options)

    inputs = [x, 6 * widths, 6 * heights, torch.randn(200, ours.count - 12, dtype=x.dtype)]
    actual = results(parametrised(ours, inverse), inputs)
    assert_close(actual, results(theirs, inputs), rtol=1e-9, atol=1e-9)


@both_directions
def test_matches_zuko(inverse):
    transforms = pytest.importorskip("zuko.transforms")
    ours = Spline(6, min_width=0.0, min_height=0.0, clip=math.log(1000))

    def theirs(x, *parameters):
        transform = transforms.MonotonicRQSTransform(*parameters)
        return (transform.inv if inverse else transform).call_and_ladj(x)

    inputs = [1.5 * t for t in spline(6).inputs(200)]
    actual = results(parametrised(ours, inverse), inputs)
    assert_close(actual, results(theirs, inputs), rtol=1e-9, atol=1e-9)


@both_directions
def test_knots_map_to_knots_continuously(inverse):
    _, widths, heights, slopes = spline(8).inputs(1)
    source, target = (
        knots(raw[0]) for raw in ((heights, widths) if inverse else (widths, heights))
    )
    x = source + torch.tensor([[-1e-13], [0], [1e-13]], dtype=torch.float64)
    y, log_slope, *grads = results(
        spline(8), [x, widths, heights, slopes], inverse=inverse, event_ndim=0
    )
    assert_close(y, target.expand(3, -1), rtol=0, atol=1e-10)
    assert_close(log_slope, log_slope[1].expand(3, -1), rtol=0, atol=1e-8)
    assert all(grad.isfinite().all() for grad in grads)


@both_directions
def test_the_identity_at_and_beyond_the_bound(inverse):
    x = torch.tensor([-1e30, -7.0, 5.000001, 1e30, math.inf, -5.0, 5.0])
    _, *parameters = spline(8).inputs(7, dtype=torch.float32)
    y, log_slope, grad_x, *grads = results(
        spline(8), [x, *parameters], inverse=inverse, event_ndim=0
    )
    assert torch.equal(y[:5], x[:5]) and not log_slope[:5].any()
    assert_close((y[5:], log_slope[5:]), (x[5:], torch.zeros(2)), rtol=0, atol=1e-5)
    assert torch.equal(grad_x[:5], torch.arange(5) / 4 - 0.625)
    assert all(grad.isfinite().all() and not grad[:5].any() for grad in grads)


@both_directions
def test_the_gradient_at_the_bound_is_that_inside(inverse):
    _, *parameters = spline(8).inputs(2)
    x = torch.tensor([-5.0, 5.0], dtype=torch.float64)
    at, inside = (
        results(spline(8), [t, *parameters], inverse=inverse) for t in (x, x * (1 - 1e-13))
    )
    assert_close(at, inside)


@pytest.mark.usefixtures("long_tiles")
@both_directions
def test_sharp_splines_in_float32(backend, inverse):
    """Half of the points lie within a few ulps of a knot."""
    count = 1_000_000 if backend == "torch" or torch.cuda.is_available() else 100_000
    op, options = spline(8), {"inverse": inverse}
    x, *parameters = op.inputs(count, dtype=torch.float32)
    parameters = [10 * p for p in parameters]
    near = knots(parameters[int(inverse)]).gather(1, torch.randint(9, (count, 1)))[:, 0]
    x[::2] = (near * (1 + EPS * torch.randint(-4, 5, (count,))))[::2]
    y, *others = results(op, [x, *parameters], **options)
    assert all(t.isfinite().all() for t in (y, *others))

    # The map increases, so the exact images of two near neighbours must enclose the result.
    slack = 8 * 5 * EPS
    with ff.use_backend("torch"):
        exact = [p.double() for p in parameters]
        below, above = (op(x.double() + d, *exact, **options)[0] for d in (-slack, slack))
    assert (y >= below - slack).all() and (y <= above + slack).all()


def test_a_discriminant_that_float32_would_turn_negative():
    # fmt: off
    widths = [0.681380569934845, -0.9955662488937378, 8.033439636230469, 10.441370010375977,
              -5.201276779174805, 8.058816909790039, 10.866966247558594, 2.592703342437744]
    heights = [18.513729095458984, 13.405808448791504, 17.658727645874023, 5.640137672424316,
               -6.7491984367370605, 0.9141378402709961, 3.947556495666504, 15.45710563659668]
    slopes = [-3.609606981277466, -2.7226247787475586, 6.278571605682373, -27.54378318786621,
              4.207586288452148, -10.226367950439453, -7.4714860916137695]
    # fmt: on
    op = parametrised(Spline(8, -3.0, 3.0, slope_shift=0.0), inverse=True)
    inputs = [torch.tensor([v]) for v in (2.7865872383117676, widths, heights, slopes)]
    x, logdet = op(*(t.double() for t in inputs))
    assert (x.item(), logdet.item()) == pytest.approx((-0.7578025153985317, 13.457917079587236))
    assert_close(x, expected(op, inputs)[0])

    single = results(op, inputs)
    edges = knots(inputs[1][0], 3.0)
    k = torch.searchsorted(edges, x).item() - 1
    assert all(t.isfinite().all() for t in single)
    assert edges[k] - 1e-5 <= single[0].item() <= edges[k + 2] + 1e-5


@both_directions
def test_huge_parameters_give_finite_results(inverse):
    x, *parameters = spline(8).inputs(64, dtype=torch.float32)
    actual = results(spline(8), [x, *(1e30 * p for p in parameters)], inverse=inverse)
    assert all(t.isfinite().all() for t in actual)
