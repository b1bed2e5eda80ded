"""How ranks that another launcher has started find each other in a store that may hold earlier starts' keys.

torchrun keeps its store when it restarts the ranks, and its agents do not agree on how often they have done so. So
rank 0 announces a fresh name, each rank signs in under it with a fresh ticket, and rank 0 answers each ticket once all
have signed in. Nothing that an earlier start left can pass for that answer.
"""

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch.distributed as dist

from unbroken.errors import RankError

_LATEST = "roll-call"


@dataclass(frozen=True)
class Seat:
    """A rank's place in one start. `prefix` sets that start's keys apart from all others in the store."""

    prefix: str
    local_rank: int
    ranks_on_host: int


def seats(prefix: str, hosts: list[str]) -> list[Seat]:
    """Number the ranks of each host from 0, given every rank's host in rank order."""
    totals = Counter(hosts)
    seated: Counter[str] = Counter()
    result = []
    for host in hosts:
        result.append(Seat(prefix, seated[host], totals[host]))
        seated[host] += 1
    return result


def take_seat(store: dist.Store, rank: int, ranks: int, host: str) -> Seat:
    """Wait until all ranks of this start are there, for as long as the store's timeout."""
    if rank == 0:
        return _call_the_roll(store, ranks, host)
    return _answer(store, rank, host)


def _call_the_roll(store: dist.Store, ranks: int, host: str) -> Seat:
    prefix = uuid.uuid4().hex
    store.set(_LATEST, prefix)
    keys = [f"{prefix}/present/{rank}" for rank in range(1, ranks)]
    for _ in _polls(store, "Not every rank has joined rank 0"):
        if not keys or store.check(keys):
            break
    entries = [json.loads(store.get(key)) for key in keys]
    own, *others = seats(prefix, [host, *(entry["host"] for entry in entries)])
    for entry, seat in zip(entries, others, strict=True):
        store.set(entry["ticket"], json.dumps(asdict(seat)))
    return own


def _answer(store: dist.Store, rank: int, host: str) -> Seat:
    ticket = f"seat/{uuid.uuid4().hex}"
    signed = None
    for _ in _polls(store, f"Rank 0 has not admitted rank {rank}"):
        if store.check([ticket]):
            break
        prefix = store.get(_LATEST).decode()
        if prefix != signed:
            store.set(f"{prefix}/present/{rank}", json.dumps({"ticket": ticket, "host": host}))
            signed = prefix
    return Seat(**json.loads(store.get(ticket)))


def _polls(store: dist.Store, complaint: str) -> Iterator[None]:
    """Yield at growing intervals, which spare the store, and raise `RankError` after its timeout."""
    limit = store.timeout.total_seconds()  # type: ignore[attr-defined]
    began = time.monotonic()
    while (waited := time.monotonic() - began) < limit:
        yield
        time.sleep(min(0.5, 0.001 + waited / 20))
    raise RankError(f"{complaint} within {limit:g} s. Check that every node has started its ranks.")
