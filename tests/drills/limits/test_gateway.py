import pytest

pytestmark = pytest.mark.drill
MIB = 1 << 20


def asking(size):
    return {"messages": [{"role": "user", "content": "x" * size}]}


def test_a_request_body(home, mock):
    server = home.relay(mock)
    assert server.chat(**asking(64 * MIB - 200)).status_code == 200
    refused = server.chat(**asking(200 * MIB))
    assert (refused.status_code, "max_request_size" in refused.text) == (413, True)
