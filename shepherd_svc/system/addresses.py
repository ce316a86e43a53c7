"""Facts about network addresses."""

from ipaddress import ip_address


def is_loopback(host: str | None) -> bool:
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return (host or "").lower().removesuffix(".") == "localhost"


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
