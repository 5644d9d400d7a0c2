import pytest

from fastflow import masks


@pytest.mark.parametrize(
    ("mask", "wanted"),
    [
        (masks.halves(5), [1, 1, 0, 0, 0]),
        (masks.alternating(5), [1, 0, 1, 0, 1]),
        (masks.checkerboard((2, 3)), [[1, 0, 1], [1, 0, 1]]),
        (masks.checkerboard((1, 2, 3)), [[[1, 0, 1], [0, 1, 0]]]),
        (masks.channels((3, 4, 4)), [[[1]], [[0]], [[0]]]),
    ],
)
def test_values(mask, wanted):
    assert mask.tolist() == wanted


def test_bad_sizes_are_refused():
    with pytest.raises(ValueError, match="at least 1 for features; got 0"):
        masks.halves(0)
    with pytest.raises(TypeError, match="whole numbers"):
        masks.alternating(2.5)
    with pytest.raises(ValueError, match=r"\(channels, \*space\)"):
        masks.checkerboard((4,))
