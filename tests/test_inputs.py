import numpy as np
import pytest
import torch

from fastflow.inputs import as_tensor


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_masked_entries_are_missing(dtype):
    data = np.ma.masked_equal(np.array([[1, -999], [2, 3]], dtype), -999)
    assert as_tensor(data, "x").isnan().tolist() == [[False, True], [False, False]]
    assert data.data[0, 1] == -999


def test_a_cell_that_is_no_number_is_named():
    pd = pytest.importorskip("pandas")
    for column, cell in [
        (pd.array([1, None], "Int64"), r"<NA> at \(1, 1\)"),
        (["1.5", "n/a"], r"'n/a' at \(1, 1\)"),
        (pd.to_datetime(["2020-01-01"] * 2), r"Timestamp.* at \(0, 1\)"),
        ([1, [2, 3]], r"\[2, 3\] at \(1, 1\)"),
    ]:
        with pytest.raises(TypeError, match=f"real numbers in x; got {cell}"):
            as_tensor(pd.DataFrame({"a": [0.5, 1.5], "b": column}), "x")


def test_ragged_input_is_refused():
    with pytest.raises(ValueError, match="Expected x as one array"):
        as_tensor((torch.zeros(5, 2), torch.zeros(5, 3)), "x")
