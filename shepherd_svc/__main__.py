import sys
from pathlib import Path

# `python -m` would import from the current folder, where tools can write.
sys.path[:] = [entry for entry in sys.path if Path(entry) != Path.cwd()]

from shepherd_svc.cli.main import main  # noqa: E402

main()
