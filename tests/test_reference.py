from pathlib import Path

from scripts.reference import page


def test_the_reference_is_current():
    written = (Path(__file__).parents[1] / "docs/reference.md").read_text()
    assert written == page(), "Run `make reference`."
