"""Makes this process one rank of a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from unbroken.config import Config
from unbroken.distributed import World, join, share_cores
from unbroken.resilience.notices import Notices
from unbroken.training.attempt import run_attempt
from unbroken.training.outcome import Outcome


def run_rank(config: Config, notices: Notices, store: dist.Store, rank: int, ranks: int, local_rank: int) -> Outcome:
    with join(rank, ranks, local_rank, store) as world:
        return run_attempt(config, world, notices)


@contextmanager
def world_here(launched: bool) -> Iterator[World]:
    """This process alone, or if `launched` with the others that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT name."""
    store: dist.Store
    if launched:
        share_cores(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        store, rank, ranks = next(dist.rendezvous("env://"))
        # torchrun keeps its store when it restarts the ranks.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    else:
        keep_to_loopback()
        store, rank, ranks = dist.HashStore(), 0, 1
    with join(rank, ranks, int(os.environ.get("LOCAL_RANK", rank)) if launched else 0, store) as world:
        yield world


def run_here(config: Config, notices: Notices, launched: bool) -> Outcome:
    with world_here(launched) as world:
        return run_attempt(config, world, notices)


def keep_to_loopback() -> None:
    """Ranks on one machine need no address that another machine can reach."""
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
