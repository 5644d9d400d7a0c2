"""``python -m benchmarks``, which takes the options of conftest.py and all of pytest's."""

import sys
from pathlib import Path

import pytest

here = str(Path(__file__).parent)
sys.exit(pytest.main([here, "-q", "--capture=no", "--benchmark-quiet", *sys.argv[1:]]))
