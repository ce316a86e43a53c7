"""The gateway's jobs, and those of its subcommands."""

from benchmarks.growth.cost import Job, cost_of
from tests.support.shepherd import provider


def list_providers(desk, size):
    desk.home.configure(providers=[provider(desk.mock, "openai", f"p{n}") for n in range(size)])
    return cost_of(desk, "provider", "list", shows=f"p{size - 1}")


JOBS = [Job("`provider list`, of {} providers", 50, list_providers)]
