"""Recorded traffic, which is not part of the repository. SHEPHERD_TEST_DATA names its folder."""

import os
from pathlib import Path

import pytest


def samples(pattern):
    """Test parameters for the matching files, or one that is skipped."""
    folder = os.environ.get("SHEPHERD_TEST_DATA")
    if not folder:
        return [pytest.param(None, marks=pytest.mark.skip("SHEPHERD_TEST_DATA is not set"))]
    paths = sorted(Path(folder).glob(pattern))
    assert paths, f"{folder} has no {pattern}"
    return [pytest.param(path, id=path.stem) for path in paths]
