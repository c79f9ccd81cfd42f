"""What an engine is told when it is one of several ranks, and the checks that engines share."""

from dataclasses import dataclass

from tokenpace.errors import InputError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Place:
    """One rank's position in its process group. A sharded engine gets it as the setting `place`."""

    rank: int
    size: int
    local_rank: int  # Its index among the ranks on this host.
    local_size: int
    ports: list[int]  # Free ports on rank 0's host, one for each rank.
    leader: str = LOOPBACK  # The address of rank 0.


def check_split(ranks: int, pipeline: bool, layers: int | None, heads: dict[str, int | None]) -> None:
    """Refuse a model whose layers (in a pipeline) or heads (otherwise) cannot be split among the ranks."""
    if pipeline:
        if layers and layers < ranks:
            raise InputError(f"{layers} layers are too few for a pipeline of {ranks} ranks")
        return
    for kind, count in heads.items():
        if count and count % ranks:
            raise InputError(f"{count} {kind} do not divide among {ranks} ranks: use another number, or --pipeline")
