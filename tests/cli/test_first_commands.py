"""The commands that users of the C++ Shepherd know, typed as its README has them."""

import shlex
import sys

from tests.support import mcp_server

TYPED = f"""
provider add sonnet anthropic --model claude-sonnet-4 --api-key sk-ant-made-up  | sonnet
provider add local --type llamacpp --model /models/qwen-72b.gguf                | local
provider add gpt --type openai --model gpt-4o --api-key sk-made-up              | gpt
provider add anthropic                                                          | (anthropic)
telemetry off                                                                   | no telemetry
provider list                                                                   | gpt-4o
provider sonnet set model claude-sonnet-4-20250514                              |
provider sonnet show                                                            | 20250514
provider sonnet use                                                             | sonnet
provider sonnet                                                                 | show
tools disable shell                                                             |
tools enable shell                                                              |
tools list                                                                      | shell
config streaming true                                                           |
config set streaming true                                                       |
config streaming                                                                | true
config max_db_size 20G                                                          |
config show                                                                     | 20G
mcp add mydb {sys.executable} {mcp_server.__file__} -e DB_HOST=localhost        |
mcp list                                                                        | mydb
mcp mydb show                                                                   | DB_HOST
mcp mydb test                                                                   | tools
mcp mydb                                                                        | command
mcp mydb remove                                                                 |
smcp add database smcp-postgres --cred DB_URL=postgresql://user:pass@host/db    |
apikey add mykey                                                                | sk-shep-
sched add morning-news "0 9 * * *" "Get me the top 5 tech news headlines"       |
sched morning-news disable                                                      |
sched morning-news enable                                                       |
sched list                                                                      | morning-news
sched morning-news show                                                         | headlines
sched morning-news remove                                                       |
"""


def test_each_works_in_an_empty_home(home):
    for line in TYPED.strip().splitlines():
        command, _, expected = line.rpartition("|")
        assert expected.strip() in home.ok(*shlex.split(command)), command
