"""A warning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """Something that a reader of the figures must know."""

    code: str
    message: str
    variant: str | None = None


@dataclass(frozen=True)
class ClientLag:
    """How late a load test's event loop ran, in seconds, and the share of a core that it used."""

    mean: float
    p99: float
    busy: float
