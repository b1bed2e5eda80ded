"""One Ray Train worker as one rank."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from unbroken.config import Config
from unbroken.errors import RunFailed, UserError
from unbroken.launch.ray.cluster import follow_driver, node_name
from unbroken.resilience.notices import Notices
from unbroken.resilience.repeat import repeating
from unbroken.runs.outcome import Outcome
from unbroken.storage import Location
from unbroken.tracking.metrics import Metrics

_SECONDS_BETWEEN_REPORTS = 1.0
_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class Assignment:
    """What the driver sends to every worker. `folder` is its working directory."""

    config: Config
    job: str
    mailbox: Any
    folder: str
    job_started: float
    attempt_started: float


def work(assignment: Assignment) -> Outcome | Exception:
    """An error that no restart can cure is returned, since Ray Train would count it as a worker's failure."""
    from unbroken.launch.rank import run_rank
    from unbroken.training.protection import Lodging

    context = ray.train.get_context()
    mailbox = assignment.mailbox
    rank = context.get_world_rank()
    ranks = context.get_world_size()
    follow_driver(assignment.folder)
    notices = Notices(assignment.job_started, assignment.attempt_started)
    if rank == 0:
        starts, restarted = ray.get(mailbox.started.remote(ranks))
        notices.job = (assignment.job, starts)
        if restarted:
            notices.attempt_started = time.time()

    def read_mail() -> None:
        if rank == 0 and not notices.received and (reason := ray.get(mailbox.reason_to_leave.remote())):
            notices.received.append(reason)

    store = _shared_store(rank)
    node = ray.get_runtime_context().get_node_id()
    agent = ray.get(mailbox.agent_for.remote(rank, node, assignment.job, node_name(node)))
    place = (context.get_local_rank(), context.get_local_world_size(), os.getpid())
    lodging = Lodging(*ray.get(agent.lodge.remote(*place)))
    done = threading.Event()
    liaison = threading.Thread(target=_liaise, args=(assignment.config, notices, rank, done), name="ray", daemon=True)
    liaison.start()
    result: Outcome | Exception
    try:
        with repeating(read_mail, _SECONDS_BETWEEN_LOOKS, "mailbox"):
            result = run_rank(assignment.config, notices, store, rank, ranks, context.get_local_rank(), None, lodging)
    except (UserError, RunFailed) as error:
        result = error
    done.set()
    liaison.join()
    return result


def _shared_store(rank: int) -> dist.Store:
    """The ranks form their own group, as under any launcher, in place of the one that Ray Train has made."""
    dist.barrier()
    dist.destroy_process_group()
    address = os.environ["MASTER_ADDR"]
    if rank:
        return dist.TCPStore(address, broadcast_from_rank_zero(0))
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    broadcast_from_rank_zero(store.port)
    return store


def _liaise(config: Config, notices: Notices, rank: int, done: threading.Event) -> None:
    """Report metrics and watch for drains. These calls are barriers that can take seconds, so no step makes them."""
    recorded = Metrics(Location.of(config.run_dir))
    reported = None
    drained = set[str]()
    while True:
        last = done.is_set()
        metrics = reported
        if rank == 0:
            with suppress(OSError):  # saves report an outage
                metrics = next(iter(recorded.recent(1)), None)
        last, metrics = broadcast_from_rank_zero((last, metrics))
        if metrics and metrics != reported:
            ray.train.report(reported := metrics)
        if last:
            return
        if (drain := ray.train.get_preemption_info()) and not drained.issuperset(drain.preempted_node_ids):
            drained.update(drain.preempted_node_ids)
            notices.warn(f"Ray is draining the nodes of ranks {', '.join(map(str, drain.preempted_ranks))}")
        if rank == 0:
            done.wait(_SECONDS_BETWEEN_REPORTS)
