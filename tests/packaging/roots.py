"""Builds a root folder that has chosen programs of this machine, and no Python."""

import re
import shutil
import subprocess
from pathlib import Path

DIST = Path(__file__).parents[2] / "dist"
_GLIBC = "libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1"


def add(root, *paths):
    """With the libraries that each needs."""
    linked = subprocess.run(["ldd", *paths], capture_output=True, text=True).stdout
    for path in {*map(str, paths), *re.findall(r"\s(/\S+) \(0x", linked)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])


def bare_root(root):
    """It has glibc, and the single file."""
    libc = re.search(r"(/\S+)/libc\.so\.6", subprocess.getoutput("ldd /bin/sh"))[1]
    add(root, *(f"{libc}/{name}" for name in _GLIBC.split()))
    for folder in ("root", "tmp", "dev", "etc"):
        (root / folder).mkdir()
    shutil.copy(DIST / "shepherd", root)
    return root
