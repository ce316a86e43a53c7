"""Ollama's native API, which unlike its OpenAI one can be told not to truncate."""

from shepherd_svc.wire.dialect import Dialect
from shepherd_svc.wire.framing import LINE_END
from shepherd_svc.wire.ollama import read_reply, write_request

OLLAMA = Dialect(
    name="ollama",
    family=read_reply.FAMILY,
    history="messages",
    knobs=write_request.KNOBS,
    frame_ending=LINE_END,
    write_request=write_request.write,
    address=write_request.address,
    notable=read_reply.NOTABLE,
    glance=read_reply.glance,
    reader=read_reply.Reader,
    read_models=read_reply.read_models,
)
