"""Which deployments a model name stands for, and which names a key may use."""

import asyncio
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from shepherd_svc.auth.keys import ClientKey
from shepherd_svc.backends.factory import Connected
from shepherd_svc.chat.errors import ChatError, Fault, bad_request
from shepherd_svc.chat.models import ModelCard
from shepherd_svc.config.settings import ANY_OTHER, AliasTarget

_LISTING_PATIENCE = 5
_NAMES_SHOWN = 40
_ROUTES_KEPT = 1024


class Deployment(Struct):
    """One model at one provider, and how it has been doing."""

    connected: Connected
    model: str
    priority: int = 1
    weight: float = 1
    failures: int = 0
    cool_until: float = 0
    # The provider itself has asked not to be called before then.
    asked_to_wait: bool = False


class Route(Struct):
    deployments: list[Deployment]
    # A key may take this route if any of these names is allowed it.
    names: tuple[str, ...]
    # It has no name of its own, so a key needs one of each deployment that it goes to.
    is_open: bool = False


class Router:
    def __init__(
        self,
        providers: Sequence[Connected],
        aliases: Mapping[str, Sequence[AliasTarget]],
        alone: bool,
        default: str,
    ) -> None:
        """A call with no model goes to `default` if that is an alias, or else the first provider.

        If that one is `alone`, it answers to every name. It is not alone just because the others
        can't be used: their calls must not come to it.
        """
        self.providers = {each.provider.name: each for each in providers}
        self.default = providers[0]
        self._alias_names = aliases.keys()
        self.sole = providers[0] if alone else None
        self._own_routes = {
            each.provider.name: self._own_route(each) for each in providers if each.model
        }
        self._aliases = {
            name: Route(deployments, (name,))
            for name, targets in aliases.items()
            if name != ANY_OTHER and (deployments := self._deployments(name, targets))
        }
        self._for_any_other = aliases.get(ANY_OTHER, ())
        # A provider's own model also answers to its model's name and its display name.
        self._named = {
            name: route for route in reversed(self._own_routes.values()) for name in route.names
        }
        self._named |= self._own_routes | self._aliases
        if default in self._aliases:
            self._named[""] = self._aliases[default]
        self._recent: dict[str, Route] = {}
        self._stores = [each for each in providers if each.provider.type == "openai-responses"]
        self.stores_objects = bool(self._stores)

    def route(self, model: str, key: ClientKey, embedding: bool = False) -> Route:
        route = self._named.get(model) or self._recent.get(model)
        if route is None:
            if len(self._recent) >= _ROUTES_KEPT:
                self._recent.clear()
            route = self._recent[model] = self._unnamed(model, key)
        if embedding and model not in self._aliases:
            connected = route.deployments[0].connected
            own = self._own_routes.get(connected.provider.name)
            names_no_model = route is own or route.is_open or not model
            if own and names_no_model and connected.provider.embedding_model:
                route = self._route(connected, connected.provider.embedding_model)
        if key.models and route.is_open:
            route = self._allowed_part(route, key)
        if key.models and not key.may_use(*route.names):
            raise ChatError(
                Fault.FORBIDDEN,
                f"This key may not use '{route.names[0]}'. It may use: {', '.join(key.models)}.",
                param="model",
            )
        return route

    def is_alias(self, name: str) -> bool:
        return name in self._aliases

    def allows(self, connected: Connected, key: ClientKey) -> bool:
        """Whether the key may use a provider's own model."""
        return key.may_use(*self._own_routes[connected.provider.name].names)

    def route_to_store(self, provider: str | None) -> Route:
        """The way to a stored object's provider, or for a new one, to the first that stores any."""
        if not self._stores:
            message = "No provider here stores responses. That takes one of type openai-responses."
            raise ChatError(Fault.NOT_FOUND, message)
        return Route(
            [Deployment(self.providers[provider] if provider else self._stores[0], "")], ()
        )

    async def cards(self, key: ClientKey, hops: int) -> list[ModelCard]:
        """The models that a key may use, under the names to call them by."""
        cards = [ModelCard(name) for name in self._aliases if key.may_use(name)]
        listings = [self._cards_of(each, key, hops) for each in self.providers.values()]
        return cards + [card for listing in await asyncio.gather(*listings) for card in listing]

    def _unnamed(self, model: str, key: ClientKey) -> Route:
        chosen = self.sole or (None if model else self.default)
        if chosen and chosen.model:
            return self._own_routes[chosen.provider.name]
        if not model:
            raise bad_request("`model` is missing. GET /v1/models lists the choices.", "model")
        if chosen:
            return self._route(chosen, model)
        # Gemini's clients put `models/` before every name.
        provider, _, name = model.removeprefix("models/").partition("/")
        connected = self.providers.get(provider)
        if connected and name and not connected.exclusive:
            return self._route(connected, name)
        if deployments := self._deployments(model, self._for_any_other):
            return Route(deployments, self._names_of(deployments[0]), is_open=True)
        raise ChatError(
            Fault.NOT_FOUND,
            f"There is no model '{model}'. Use one of: {self._choices(key)}.",
            param="model",
        )

    def _allowed_part(self, route: Route, key: ClientKey) -> Route:
        allowed = [each for each in route.deployments if key.may_use(*self._names_of(each))]
        return Route(allowed, self._names_of(allowed[0])) if allowed else route

    def _names_of(self, deployment: Deployment) -> tuple[str, ...]:
        connected = deployment.connected
        if deployment.model == connected.model:
            return self._own_routes[connected.provider.name].names
        return self.names_of(connected, deployment.model)

    def _choices(self, key: ClientKey) -> str:
        named = self._aliases | self._own_routes
        names = [name for name, route in named.items() if key.may_use(*route.names)]
        if key.models:
            names += [pattern for pattern in key.models if "/" in pattern]
        else:
            names += [
                f"{name}/MODEL" for name, each in self.providers.items() if not each.exclusive
            ]
        return ", ".join(list(dict.fromkeys(names or key.models))[:_NAMES_SHOWN])

    async def _cards_of(self, connected: Connected, key: ClientKey, hops: int) -> list[ModelCard]:
        provider = connected.provider
        listed: list[ModelCard] = []
        if not (connected.model and provider.context_size):
            try:
                async with asyncio.timeout(_LISTING_PATIENCE):
                    listed = await connected.backend.models(hops)
            except (ChatError, TimeoutError) as error:
                # One provider's trouble must not hide the others' models.
                if self.sole and not connected.model:
                    late = ChatError(
                        Fault.OUTAGE, "The provider lists no models in time.", status=504
                    )
                    raise (error if isinstance(error, ChatError) else late) from None
        if not connected.model:
            prefix = "" if self.sole else f"{provider.name}/"
            allowed = [
                card for card in listed if key.may_use(*self._route(connected, card.id).names)
            ]
            return [structs.replace(card, id=prefix + card.id) for card in allowed]
        if not self.allows(connected, key):
            return []
        known = next((card for card in listed if card.id == connected.model), ModelCard(""))
        name = (provider.display_name or connected.model) if self.sole else provider.name
        return [ModelCard(name, provider.context_size or known.context_size, known.created)]

    def _deployments(self, alias: str, targets: Sequence[AliasTarget]) -> list[Deployment]:
        deployments = []
        for target in targets:
            if connected := self.providers.get(target.provider):
                # With neither model set, the alias is itself the model's name at the provider.
                model = target.model or connected.model or alias
                deployments.append(Deployment(connected, model, target.priority, target.weight))
        return deployments

    def names_of(self, connected: Connected, model: str) -> tuple[str, ...]:
        """The names by which a key may be allowed a provider's model.

        Its bare name is none of them where that would mean something else here. OpenRouter's
        `anthropic/claude-x` must not be open to a key for our provider `anthropic`.
        """
        qualified = f"{connected.provider.name}/{model}"
        first = model.partition("/")[0]
        another = first in self.providers and first != connected.provider.name
        return (qualified,) if another or model in self._alias_names else (model, qualified)

    def _route(self, connected: Connected, model: str) -> Route:
        return Route([Deployment(connected, model)], self.names_of(connected, model))

    def _own_route(self, connected: Connected) -> Route:
        provider, route = connected.provider, self._route(connected, connected.model)
        names = [*route.names, provider.name, provider.display_name]
        if provider.model and provider.model != connected.model:  # as for an Azure deployment
            names += self.names_of(connected, provider.model)
        return Route(route.deployments, tuple(filter(None, names)))
