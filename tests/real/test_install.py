"""`pip install` from a wheel and from a git URL, used outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.real.parts import ENGINE_PATH, MODEL
from tests.real.test_engines import chained_answer
from tests.support.shepherd import Home

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_shepherd_chains_to_the_real_model(tmp_path, source):
    package = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, CHECKOUT]
        subprocess.run(build, check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", package], check=True, cwd=tmp_path)

    home = Home(tmp_path / "home", command=tmp_path / "venv/bin/shepherd")
    try:
        first = home.serve(
            "-m", MODEL, "--threads", "1", PATH=f"{ENGINE_PATH}:{os.environ['PATH']}"
        )
        assert "Paris" in chained_answer(home, first)
    finally:
        home.close()
