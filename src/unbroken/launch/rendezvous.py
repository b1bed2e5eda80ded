"""How a process finds the other ranks, and forms a process group with them.

Ranks that another launcher has started meet in a store that may hold earlier starts' keys: torchrun keeps its store
when it restarts the ranks, and its agents do not agree on how often they have done so. So rank 0 announces a fresh
name, each rank registers under it with a fresh key for the reply, and rank 0 replies to each once all have registered.
Nothing that an earlier start left can pass for that reply.
"""

import json
import os
import socket
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import torch.distributed as dist

from unbroken.distributed import World, join, share_cores
from unbroken.errors import RankError, UserError
from unbroken.launch.rpc import LOOPBACK, ONLY_ON_MASTER_ADDR

_LATEST = "rendezvous"


@dataclass(frozen=True)
class RankAssignment:
    """A rank's place in one start. `prefix` sets that start's keys apart from all others in the store."""

    prefix: str
    local_rank: int
    ranks_on_host: int


def assignments(prefix: str, hosts: list[str]) -> list[RankAssignment]:
    """Number the ranks of each host from 0, given every rank's host in rank order."""
    totals = Counter(hosts)
    assigned: Counter[str] = Counter()
    result = []
    for host in hosts:
        result.append(RankAssignment(prefix, assigned[host], totals[host]))
        assigned[host] += 1
    return result


def get_assignment(store: dist.Store, rank: int, ranks: int, host: str) -> RankAssignment:
    """Wait until all ranks of this start are there, for as long as the store's timeout."""
    if rank == 0:
        return _assign(store, ranks, host)
    return _register(store, rank, host)


def _assign(store: dist.Store, ranks: int, host: str) -> RankAssignment:
    prefix = uuid.uuid4().hex
    store.set(_LATEST, prefix)
    keys = [f"{prefix}/present/{rank}" for rank in range(1, ranks)]
    for _ in _polls(store, "Not every rank has joined rank 0"):
        if not keys or store.check(keys):
            break
    entries = [json.loads(store.get(key)) for key in keys]
    own, *others = assignments(prefix, [host, *(entry["host"] for entry in entries)])
    for entry, assignment in zip(entries, others, strict=True):
        store.set(entry["reply"], json.dumps(asdict(assignment)))
    return own


def _register(store: dist.Store, rank: int, host: str) -> RankAssignment:
    reply_key = f"assignment/{uuid.uuid4().hex}"
    registered = None
    for _ in _polls(store, f"Rank 0 has not admitted rank {rank}"):
        if store.check([reply_key]):
            break
        prefix = store.get(_LATEST).decode()
        if prefix != registered:
            store.set(f"{prefix}/present/{rank}", json.dumps({"reply": reply_key, "host": host}))
            registered = prefix
    return RankAssignment(**json.loads(store.get(reply_key)))


def _polls(store: dist.Store, complaint: str) -> Iterator[None]:
    """Yield at growing intervals, which spare the store, and raise `RankError` after its timeout."""
    limit = store.timeout.total_seconds()  # type: ignore[attr-defined]
    began = time.monotonic()
    while (waited := time.monotonic() - began) < limit:
        yield
        time.sleep(min(0.5, 0.001 + waited / 20))
    raise RankError(f"{complaint} within {limit:g} s. Check that every node has started its ranks.")


@contextmanager
def world_here(launched: bool) -> Iterator[World]:
    """This process alone, or if `launched` with the others that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT name."""
    if dist.is_initialized():
        raise UserError("This process is in a process group already. unbroken forms its own, and one at a time.")
    if launched:
        joining = _join_the_others()
    else:
        keep_to_loopback()
        joining = join(0, 1, 0, dist.HashStore())
    with joining as world:
        yield world


@contextmanager
def _join_the_others() -> Iterator[World]:
    with _listening_on_one_address():
        store, rank, ranks = next(dist.rendezvous("env://"))
        assignment = get_assignment(store, rank, ranks, socket.gethostname())
        # Some launchers, such as Kubeflow's, do not say where on its node a rank is.
        local_rank = int(os.environ.get("LOCAL_RANK", assignment.local_rank))
        share_cores(int(os.environ.get("LOCAL_WORLD_SIZE", assignment.ranks_on_host)))
        with join(rank, ranks, local_rank, dist.PrefixStore(assignment.prefix, store)) as world:
            yield world


def keep_to_loopback() -> None:
    """Make gloo and NCCL use loopback, since ranks on one machine need no address that another can reach."""
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


@contextmanager
def _listening_on_one_address() -> Iterator[None]:
    """Have rank 0's store listen only where the ranks meet, if that is sure to be its own address. torch takes all."""
    is_on_one_node = os.environ.get("MASTER_ADDR") == LOOPBACK
    if is_on_one_node:
        keep_to_loopback()
    # torchrun's agent has the store on that port already.
    has_a_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not (is_on_one_node or ONLY_ON_MASTER_ADDR in os.environ) or os.environ["RANK"] != "0" or has_a_store:
        yield
        return
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    listener = socket.create_server((address, port), backlog=socket.SOMAXCONN).detach()
    # The rendezvous shares the server of a store that has the same port.
    store = dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
    )
    yield
    del store
