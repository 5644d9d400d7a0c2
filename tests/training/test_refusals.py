import copy
import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fastflow as ff

X = np.random.default_rng(0).normal(size=(40, 3))
ONES = np.ones(40)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def loader(*arrays):
    return DataLoader(TensorDataset(*(torch.tensor(array) for array in arrays)), 8)


CONTEXT = {"context": 3}
FITS = [
    ({}, {"data": changed(X, (7, 2), math.nan)}, "nan in row 7, column 2"),
    ({}, {"data": changed(X, (0, 1), -math.inf)}, "-inf in row 0, column 1"),
    ({}, {"data": changed(X, (3, 1), 1e60)}, "float32 .* row 3, column 1"),
    ({}, {"data": changed(X, np.s_[:, 1], 0.1)}, "0.1 all through column 1"),
    ({}, {"data": changed(X, np.s_[:, 2], 1.7e9 + 10 * X[:, 2])}, "float32 .* column 2"),
    ({}, {"data": X * [1, 1e-50, 1]}, "float32 .* column 1"),
    ({}, {"data": X[:3]}, "at least 10 rows.* got 3"),
    ({}, {"data": X[:0]}, "at least 10 rows.* got 0"),
    ({}, {"data": X[:, :2]}, r"\(rows, 3\); got \(40, 2\)"),
    ({}, {"data": X[0]}, r"\(rows, 3\); got \(3,\)"),
    ({"bounds": (-9, 9)}, {"data": changed(X, (5, 0), 10)}, "bounds .* row 5, column 0"),
    ({"bounds": (-1e9, 1e9)}, {}, r"bounds near enough .* -1e\+09 .* column 0"),
    ({"bounds": (-1e4, math.inf)}, {"data": X * [1, 1e-3, 1]}, "bounds near enough .* column 1"),
    ({}, {"context": X}, "no context"),
    (CONTEXT, {}, "a context .* got none"),
    (CONTEXT, {"context": X[:39]}, "each of 40 rows; got 39"),
    (CONTEXT, {"context": X[:, :2]}, r"the context of shape \(rows, 3\)"),
    (CONTEXT, {"context": changed(X, (9, 0), math.nan)}, "the context; got nan in row 9"),
    (CONTEXT, {"context": X * 10 + 1.7e9}, "column 0 of the context"),
    ({}, {"weights": changed(ONES, 4, -1)}, "-1.0 in row 4"),
    ({}, {"weights": changed(ONES, 4, math.nan)}, "nan in row 4"),
    ({}, {"weights": ONES[:39]}, r"shape \(40,\)"),
    ({}, {"weights": ONES * 0}, "positive weight; got 0"),
    ({}, {"weights": changed(ONES, 4, 1e9)}, "5 equal rows; got 1, .* row 4"),
    ({}, {"validation": 1}, "validation"),
    ({}, {"epochs": 0}, "epochs"),
    ({}, {"batch_size": 0}, "batch_size"),
    ({}, {"lr": math.nan}, "lr"),
    ({}, {"weight_decay": -1}, "weight_decay"),
    ({}, {"data": loader(changed(X, (19, 2), math.nan))}, "nan in row 19, column 2"),
    ({}, {"data": loader(changed(X, np.s_[:, 1], 2))}, "all through column 1"),
    ({}, {"data": loader(X[:0])}, "at least 10 rows"),
    ({}, {"data": loader(X, ONES)}, r"batches of \(x\)"),
    (CONTEXT, {"data": loader(X)}, r"batches of \(x, context\)"),
    ({}, {"data": loader(X), "weights": ONES}, "no weights="),
]


@pytest.mark.parametrize(("settings", "arguments", "message"), FITS)
def test_fit_refuses_and_changes_nothing(settings, arguments, message):
    flow = ff.RealNVP(3, layers=2, hidden=(4,), **settings)
    before = copy.deepcopy(flow.state_dict())
    with pytest.raises(ValueError, match=message):
        ff.fit(flow, **{"data": X, "progress": False, **arguments})
    torch.testing.assert_close(flow.state_dict(), before, rtol=0, atol=0)


def test_a_data_frames_column_is_named():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["mass", "time", "spin"])
    frame["time"] = 1.7e9 + 10 * frame["time"]
    with pytest.raises(ValueError, match=r"column 1 \('time'\)"):
        ff.fit(ff.RealNVP(3), frame)
    flow = ff.RealNVP(3, layers=2).double()
    ff.fit(flow, frame, epochs=1, progress=False)
    assert flow.sample(500)[:, 1].std() == pytest.approx(10, rel=0.4)


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(TypeError, match="as validation; got ndarray"):
        ff.fit(ff.RealNVP(3), X, validation=X)
    with pytest.raises(TypeError, match="DataLoader; got a bare TensorDataset"):
        ff.fit(ff.RealNVP(3), loader(X).dataset)


def test_a_discrete_column_is_reported():
    frame = pytest.importorskip("pandas").DataFrame({"mass": X[:, 0], "seen": X[:, 1] > 0})
    with pytest.warns(UserWarning, match=r"Only 2 distinct .* column 1 \('seen'\)"):
        ff.fit(ff.RealNVP(2, layers=2), frame, epochs=1, progress=False)


def test_a_wrapped_or_frozen_flow_is_refused():
    with pytest.raises(TypeError, match="Expected a Flow"):
        ff.fit(torch.nn.Sequential(ff.RealNVP(3)), X)
    with pytest.raises(ValueError, match="weights to train"):
        ff.fit(ff.RealNVP(3).requires_grad_(False), X)


WEIGHT = torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("log_density", "message"),
    [
        (lambda x: -x.square(), r"shape \(\d+,\) .* got \(\d+, 2\)"),
        (lambda x: -x.square().sum(1, keepdim=True), r"got \(\d+, 1\)"),
        (lambda x: -x.square().sum(), r"got \(\)"),
        (lambda x: -x.detach().numpy().sum(1), "got ndarray"),
        (lambda x: -x.detach().square().sum(1), "without a gradient"),
        (lambda x: -x.detach().square().sum(1) * WEIGHT, "without a gradient"),
    ],
)
def test_fit_density_refuses(log_density, message):
    with pytest.raises(ValueError, match=message):
        ff.fit_density(ff.RealNVP(2), log_density)


def test_fit_density_refuses_a_conditional_flow():
    with pytest.raises(ValueError, match="without context"):
        ff.fit_density(ff.RealNVP(2, 1), lambda x: -x.square().sum(1))
