"""Watches over one rank's attempt: for hangs, signals, a lost lease and slow ranks. Any rank can raise its alarm."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from unbroken.config.schema import ResilienceConfig
from unbroken.distributed import World
from unbroken.errors import some_of
from unbroken.resilience import health
from unbroken.resilience.clouds import watching_the_cloud
from unbroken.resilience.notices import Notices
from unbroken.resilience.watchdog import Watchdog
from unbroken.runs.recorder import Recorder
from unbroken.runs.run_dir import RunDir
from unbroken.storage import without_retries
from unbroken.tracking.console import warn
from unbroken.training.policy import LEASE_LOST, LEAVE, WARNING

log = logging.getLogger(__name__)

TIMING_DUE = "timing_due"


class Monitor:
    """Until it is `running`, it only passes on notices and prints alarms, which is all that scoring a model needs.

    Attributes:
        lease_lost: Is set, on rank 0, once the run is no longer this attempt's.
        run_dir: The run's directory. Writes through it check the lease.
        nodes: Each rank's machine.
    """

    def __init__(self, world: World, notices: Notices | None = None, attempt: str = "") -> None:
        self.attempt = attempt
        self.notices = notices or Notices()
        self.lease_lost = threading.Event()
        self.watchdog = Watchdog.off()
        self.run_dir: RunDir | None = None
        self.nodes: list[str] = []
        self._world = world
        self._stragglers = health.Stragglers()
        self._named_stragglers: list[int] = []
        self._timed_at = time.monotonic()

    @contextmanager
    def running(
        self, config: ResilienceConfig, run_dir: RunDir, hosts: list[str], nodes: list[str], has_agent: bool
    ) -> Iterator[None]:
        self.run_dir = run_dir
        self.nodes = nodes
        stacks = run_dir.root.fenced(None) / "hangs" / self.attempt  # this attempt's own, and the storage may hang
        self.watchdog = Watchdog(config.hang_seconds, stacks, self._world.rank, hosts, partial(self.alarm, "hang"))
        with ExitStack() as stack:
            stack.enter_context(self.watchdog.running())
            if self._world.local_rank == 0 and not has_agent:  # an agent asks for its ranks, even while they are stuck
                stack.enter_context(watching_the_cloud(config, self.notices.warn))
            yield

    def flags(self) -> dict[str, bool]:
        """What this rank has noticed."""
        is_time_to_time = time.monotonic() - self._timed_at >= health.SECONDS_BETWEEN_TIMINGS
        return {
            LEAVE: self.notices.pending(),
            WARNING: self.notices.warned(),
            LEASE_LOST: self.lease_lost.is_set(),
            TIMING_DUE: is_time_to_time and self._world.size > 1,
        }

    def alarm(self, event: str, message: str) -> None:
        """Print and record a message from whichever rank knows, since rank 0 may be the trouble."""
        warn(message)
        if self.run_dir:
            with without_retries():  # the storage may be the trouble too
                self.run_dir.events.record(self.attempt, event, message=message)

    def report_fallback(self, message: str) -> None:
        self.alarm("fallback", message)

    def look_for_stragglers(self, step: int, recorder: Recorder) -> None:
        """Time every rank's device, and name those that stay slow."""
        seconds = self._world.table({"seconds": health.time_product(self._world.device)})["seconds"]
        self._timed_at = time.monotonic()
        factors = self._stragglers.after(seconds)
        if list(factors) == self._named_stragglers:
            return
        self._named_stragglers = list(factors)
        names = [f"rank {rank} on {self.nodes[rank]} is {factor:.1f} times slower" for rank, factor in factors.items()]
        recorder.event("stragglers", step=step, ranks=self._named_stragglers, message=some_of(names))
        if names:
            log.warning("A straggler holds the run up: %s than the others.", some_of(names))
        else:
            log.info("No rank is a straggler any longer.")
