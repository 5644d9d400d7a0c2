import pytest

import fastflow as ff


@pytest.fixture(autouse=True)
def formula():
    """Under "auto", some layers would leave these tests' small calls to their library."""
    with ff.use_backend("torch"):
        yield
