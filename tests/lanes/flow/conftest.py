import pytest

from tests.support.forge import FakeForge


@pytest.fixture
def yard(yard):
    """Its agent adds each prompt to a file, and so always has something to commit."""
    yard.settings(agent="scribe", agents={"scribe": "cat >> src/prompts"})
    return yard


@pytest.fixture
def github(yard, other_mock):
    return FakeForge(yard, "github", other_mock)


@pytest.fixture(params=["github", "gitlab"])
def forge(request, yard, other_mock):
    return FakeForge(yard, request.param, other_mock)
