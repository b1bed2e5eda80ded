"""Makes this process one rank of a run."""

import os

import torch.distributed as dist

from unbroken.config import Config
from unbroken.distributed import join, share_cores
from unbroken.resilience.notices import Notices
from unbroken.training.attempt import run_attempt
from unbroken.training.outcome import Outcome


def run_rank(config: Config, notices: Notices, store: dist.Store, rank: int, ranks: int, local_rank: int) -> Outcome:
    with join(rank, ranks, local_rank, store) as world:
        return run_attempt(config, world, notices)


def run_alone(config: Config, notices: Notices) -> Outcome:
    keep_to_loopback()
    return run_rank(config, notices, dist.HashStore(), 0, 1, 0)


def run_from_environment(config: Config, notices: Notices) -> Outcome:
    """Under torchrun, or anything else that sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."""
    share_cores(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    store, rank, ranks = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the ranks.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    return run_rank(config, notices, store, rank, ranks, int(os.environ.get("LOCAL_RANK", rank)))


def keep_to_loopback() -> None:
    """Ranks on one machine need no address that another machine can reach."""
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
