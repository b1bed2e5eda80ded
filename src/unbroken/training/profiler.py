"""Records a window of rank 0's steps with torch's profiler."""

import logging
import tempfile
from pathlib import Path

from torch.profiler import profile, supported_activities

from unbroken.errors import ClaimLost, summarise
from unbroken.storage import Location

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, window: tuple[int, int] | None, folder: Location) -> None:
        """`window` is the first step and the last."""
        self._window = range(window[0], window[1] + 1) if window else range(0)
        self._folder = folder
        self._running: profile | None = None
        self._steps: list[int] = []

    def before(self, step: int) -> None:
        if step not in self._window:
            self.close()
            return
        if not self._running:
            self._running = profile(activities=supported_activities(), record_shapes=True)
            self._running.start()
        self._steps.append(step)

    def close(self) -> None:
        if not (profiler := self._running):
            return
        self._running = None
        profiler.stop()
        name = f"steps-{self._steps[0]}-{self._steps[-1]}"
        order = "self_cuda_time_total" if len(supported_activities()) > 1 else "self_cpu_time_total"
        try:
            with tempfile.TemporaryDirectory() as scratch:
                profiler.export_chrome_trace(f"{scratch}/trace.json.gz")
                (self._folder / f"{name}.json.gz").write_bytes(Path(scratch, "trace.json.gz").read_bytes())
            (self._folder / f"{name}.txt").write_bytes(profiler.key_averages().table(order, row_limit=40).encode())
            log.info("The profile is in %s", self._folder / f"{name}.txt")
        except (OSError, ClaimLost) as error:
            log.warning("Cannot write the profile: %s", summarise(error))
