"""Clients' keys: made, limited and revoked as `shepherd apikey` does it."""

from shepherd_svc.commands.apikeys import Keys, described
from shepherd_svc.commands.key_rules import KeyChange
from shepherd_svc.frontends.web.visit import Done, View, Visit

GRANTS = ("session", "metrics", "tools", "network", "admin")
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
    return Done(
        f"Saved the limits of {_keys(visit).change(visit.text('name'), _rules(visit)).name}."
    )


def revoke(visit: Visit) -> Done:
    _keys(visit).remove(visit.text("name"))
    return Done(f"Revoked {visit.text('name')}.")


def _keys(visit: Visit) -> Keys:
    store = visit.parts.config.settings.apikey_store
    return Keys(visit.parts.home, store, actor=f"{visit.key.name}, on the web")


def _rules(visit: Visit) -> KeyChange:
    """A field that is left empty lifts its limit."""

    def amount(name: str) -> str:
        return visit.text(name) or "none"

    return KeyChange(
        models=[visit.text("models") or "all"],
        expires=visit.text("expires") or None,
        rpm=amount("rpm"),
        tpm=amount("tpm"),
        budget=[f"{amount(f'usd_per_{each}')}/{each}" for each in ("day", "month")],
        token_budget=[f"{amount(f'tokens_per_{each}')}/{each}" for each in ("day", "month")],
    )
