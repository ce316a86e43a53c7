"""The one road to a model: check the key's rights, pick a deployment, fail over, and count."""

import asyncio
import logging
import random
from itertools import count

from shepherd_svc.auth.owners import Owner
from shepherd_svc.auth.usage import Meter
from shepherd_svc.backends.attempt import Shared
from shepherd_svc.backends.backend import Call, Sink
from shepherd_svc.backends.balance import Balancer
from shepherd_svc.backends.routing import Deployment, Route, Router
from shepherd_svc.chat.errors import ChatError, Fault
from shepherd_svc.system.terminal import printable
from shepherd_svc.wire.replies import Progress
from shepherd_svc.wire.responses import RESPONSES
from shepherd_svc.wire.responses.references import stored_references
from shepherd_svc.wire.selectors import other_models

log = logging.getLogger(__name__)

# Another deployment may not have these. Any other fault lies in the request.
_WORTH_FAILING_OVER = {
    *(Fault.OUTAGE, Fault.RATE_LIMIT, Fault.QUOTA, Fault.PROVIDER_AUTH),
    *(Fault.FORBIDDEN, Fault.NOT_FOUND),
}
_PASSING = (Fault.OUTAGE, Fault.RATE_LIMIT)
_FIRST_WAIT = 0.25
_METERED = ("generate", "embed")


class Gateway:
    def __init__(self, router: Router, shared: Shared, meter: Meter) -> None:
        self.router = router
        self.meter = meter
        self._settings = shared.settings
        self._owners = shared.owners
        self._balancer = Balancer(shared.settings.cooldown)

    async def serve(self, call: Call, sink: Sink) -> None:
        if call.dialect is RESPONSES:
            route = await self._route_by_stored_objects(call)
        else:
            route = self.router.route(call.model, call.key, call.operation == "embed")
        call.model_names = route.names
        if call.key.models:
            _check_other_models(call)

        deployments, mark = route.deployments, None
        for retries_made in count():
            if len(route.deployments) > 1:
                deployments, mark = self._balancer.order(Route(deployments, ()), call)
            failures = []
            for deployment in deployments:
                error = await self._attempt(call, deployment, sink)
                if error is None:
                    return self._balancer.succeeded(deployment, mark)
                failures.append((deployment, error, sink.headers))
            # The client hears of the failure that will be over soonest.
            deployment, error, sink.headers = min(failures, key=lambda each: _outlook(each[1]))
            wait = _wait_for(error, retries_made)
            if retries_made == self._settings.retries or wait > self._settings.max_retry_wait:
                raise error
            await asyncio.sleep(wait)
            deployments = [deployment]
        return None

    async def _attempt(self, call: Call, deployment: Deployment, sink: Sink) -> ChatError | None:
        """Returns a failure that another attempt may get past, and raises any other."""
        progress = Progress()
        refused = False
        sink.headers = b""
        try:
            await deployment.connected.backend.answer(call, deployment.model, sink, progress)
        except ChatError as error:
            refused = not sink.started
            if error.fault not in _WORTH_FAILING_OVER:
                raise
            name = deployment.connected.provider.name
            log.warning("%s failed with %d: %s", name, error.status, printable(error.message[:300]))
            self._balancer.failed(deployment, error)
            if sink.started:
                raise
            return error
        finally:
            if call.operation in _METERED and (progress.usage or not refused):
                known = progress.usage if progress.done or progress.reason else None
                self.meter.record(call.key, known or call.estimated_usage(progress))
        return None

    async def _route_by_stored_objects(self, call: Call) -> Route:
        """An object is usable only by the key that made it, and only where it is stored."""
        references = stored_references(call.body)
        if object_id := call.path.partition("?")[0].partition("/")[2].partition("/")[0]:
            references[object_id] = "id"
        owner: Owner | None = None
        # A translation refuses these fields by name, which says more than "not found".
        for object_id, field in references.items() if self.router.stores_objects else ():
            owner = await self._owners.find(object_id)
            if not owner or owner.key != call.key.id or owner.provider not in self.router.providers:
                message = f"`{field}` names '{object_id[:80]}', which this key did not make here."
                raise ChatError(Fault.NOT_FOUND, message, param=field)
        if call.operation == "stored":
            return self.router.route_to_store(owner.provider if owner else None)
        route = self.router.route(call.model, call.key)
        if owner is None:
            return route
        there = [
            each for each in route.deployments if each.connected.provider.name == owner.provider
        ]
        if not there:
            message = f"That stored object is at '{owner.provider}'. Ask for a model there."
            raise ChatError(Fault.BAD_REQUEST, message, param="model")
        return Route(there, route.names)


def _outlook(error: ChatError) -> tuple[bool, float]:
    return error.fault not in _PASSING, error.retry_after or 0


def _wait_for(error: ChatError, retries_made: int) -> float:
    """How long before the same deployment is worth asking again."""
    if error.fault not in _PASSING or error.retried or error.status == 504:
        return float("inf")
    return max(error.retry_after or 0, _FIRST_WAIT * 2**retries_made * random.uniform(1, 1.5))


def _check_other_models(call: Call) -> None:
    for field, model in other_models(call.body):
        if not call.key.may_use(model):
            message = f"`{field}` names '{model[:80]}', which this key may not use."
            raise ChatError(Fault.FORBIDDEN, message, param=field)
