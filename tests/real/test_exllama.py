"""Holds the fake exllamav2 to the real package's source, which can't be imported without a GPU."""

import ast
import re
from pathlib import Path

import pytest

from shepherd_svc.backends.local.exllama import recipe
from tests.real.parts import EXLLAMA

pytestmark = pytest.mark.real

FAKE = Path(__file__).parents[1] / "backends/local/exllama/fake/exllamav2"


def signatures(folder):
    """By class and method: the parameters in order, and those that have no default."""
    found = {}
    trees = (ast.parse(file.read_text()) for file in folder.rglob("*.py"))
    for kind in (node for tree in trees for node in ast.walk(tree) if type(node) is ast.ClassDef):
        fields = [each.target.id for each in kind.body if type(each) is ast.AnnAssign]
        found[kind.name, "__init__"] = (["self", *fields], [], [])
        for method in (each for each in kind.body if type(each) is ast.FunctionDef):
            ordered = [each.arg for each in method.args.args]
            required = ordered[: len(ordered) - len(method.args.defaults)]
            named = [each.arg for each in method.args.kwonlyargs]
            found[kind.name, method.name] = (ordered, named, required)
    return found


def test_whatever_the_fake_accepts_the_real_one_does():
    real = signatures(EXLLAMA)
    for name, (ordered, named, _) in signatures(FAKE).items():
        if not name[1].startswith("_") or name[1] == "__init__":
            theirs, their_named, required = real[name]
            assert ordered == theirs[: len(ordered)], name
            assert set(named) <= {*theirs, *their_named}, name
            assert set(required) <= {*ordered, *named} or ordered == ["self"], name


def test_every_key_and_attribute_that_we_read_is_in_the_real_source():
    ours = Path(recipe.__file__).with_name("gpu.py").read_text()
    theirs = "".join(file.read_text() for file in EXLLAMA.rglob("*.py"))
    keys = re.findall(r'(?:result|each)(?:\[|\.get\()("\w+")|== ("\w+")', ours)
    names = re.findall(r"\b(?:config|attention|_tokenizer)\.(\w+)", ours)
    assert len(keys) > 8
    assert [each for each in (*map("".join, keys), *names) if each not in theirs] == []
