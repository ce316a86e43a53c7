"""The gateway's answers about itself: health, status and models."""

import os
import time
from typing import Any

from shepherd_svc import __version__
from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.backends.gateway import Gateway
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.chat.models import ModelCard
from shepherd_svc.wire.dialect import ServedDialect

# The C++ Shepherd's scripts read these fields.
HEALTH = {"status": "ok", "server_type": "api", "backend_connected": True}


def status(gateway: Gateway, key: ClientKey, started: float, answered: int) -> dict[str, Any]:
    default = gateway.router.default
    usage = gateway.meter.by_key
    return {
        "status": "ok",
        "server_type": "api",
        "version": __version__,
        "pid": os.getpid(),
        "uptime_seconds": int(time.monotonic() - started),
        "requests_processed": answered,
        "model": default.model,
        "context_size": default.provider.context_size,
        "usage": {name: usage[name] for name in usage if name == key.name or key.has("metrics")},
    }


async def model(
    gateway: Gateway, dialect: ServedDialect, name: str, key: ClientKey, hops: int
) -> dict[str, Any]:
    router = gateway.router
    route = router.route(name, key)
    cards = {card.id: card for card in await router.cards(key, hops)}
    # By whichever of its names it was asked for, the card is that of the model that would answer.
    card = next((cards[each] for each in (name, *route.names) if each in cards), None)
    if card is None and route.deployments[0].connected.model:
        card = ModelCard(name)  # another model of a provider whose list is not published
    if card is None:
        message = f"There is no model '{name}'. GET /v1/models lists them."
        raise ChatError(Fault.NOT_FOUND, message, param="model")
    return dialect.model_body(card)
