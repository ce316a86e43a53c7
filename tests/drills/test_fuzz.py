import subprocess
import sys

import pytest

pytestmark = pytest.mark.drill


@pytest.mark.parametrize("target", ["request", "stream", "scope", "handshake", "spec"])
def test_fuzzing_finds_no_crash(target, tmp_path):
    """The same inputs each time. Without -seed and -runs, it searches on."""
    pytest.importorskip("atheris")
    flags = ("-seed=1", "-runs=30000", "-timeout=20", f"-artifact_prefix={tmp_path}/")
    command = [sys.executable, "-m", "tests.drills.fuzz", target, tmp_path, *flags]
    done = subprocess.run(command, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
