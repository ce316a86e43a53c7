"""Clients' keys: made, limited and revoked as `shepherd apikey` does it."""

from shepherd_svc.commands.apikeys import Keys, described
from shepherd_svc.commands.key_rules import KeyChange
from shepherd_svc.frontends.web.visit import Done, View, Visit

GRANTS = {
    "session": "The assistant and lanes",
    "metrics": "Usage and metrics",
    "tools": "The server's tools",
    "network": "Tools that reach the network",
    "admin": "Everything",
}
_KEYS_A_PAGE = 25


def page(visit: Visit) -> View:
    wanted, start = visit.text("q").casefold(), visit.number("from")
    found = [key for key in _keys(visit).all() if wanted in f"{key.name} {key.notes}".casefold()]
    rows = list(map(described, found[start : start + _KEYS_A_PAGE]))
    paging = {"start": start, "size": _KEYS_A_PAGE, "found": len(found)}
    return View("keys", {"rows": rows, "q": visit.text("q"), "grants": GRANTS, **paging})


def create(visit: Visit) -> Done:
    change = _rules(visit)
    change.grant = [grant for grant in GRANTS if visit.ticked(grant)]
    key, token = _keys(visit).add(visit.text("name"), change)
    return Done(f"The key for {key.name}. It is shown only now.", secret=token)


def limit(visit: Visit) -> Done:
    if (change := _rules(visit)) == KeyChange():
        return Done("Nothing was changed.")
    return Done(f"Saved the limits of {_keys(visit).change(visit.text('name'), change).name}.")


def revoke(visit: Visit) -> Done:
    _keys(visit).remove(visit.text("name"))
    return Done(f"Revoked {visit.text('name')}.")


def _keys(visit: Visit) -> Keys:
    store = visit.parts.config.settings.apikey_store
    return Keys(visit.parts.home, store, actor=f"{visit.key.name}, on the web")


def _rules(visit: Visit) -> KeyChange:
    """Only the fields that were edited are sent. One that was emptied lifts its limit."""

    def given(name: str, if_empty: str = "none") -> str | None:
        return visit.text(name) or if_empty if name in visit.fields else None

    def budgets(unit: str) -> list[str]:
        amounts = {period: given(f"{unit}_per_{period}") for period in ("day", "month")}
        return [f"{amount}/{period}" for period, amount in amounts.items() if amount]

    return KeyChange(
        models=list(filter(None, [given("models", "all")])),
        expires=visit.text("expires") or None,
        rpm=given("rpm"),
        tpm=given("tpm"),
        concurrency=given("concurrency"),
        budget=budgets("usd"),
        token_budget=budgets("tokens"),
    )
