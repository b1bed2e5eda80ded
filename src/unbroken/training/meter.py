"""Measures steps: their speed, their memory, and a profile."""

import logging
import resource
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil
import torch
from torch.profiler import profile, supported_activities

from unbroken.data.load.pack import Pack
from unbroken.distributed import World
from unbroken.errors import LeaseLost, summarise
from unbroken.gpus import GIB, gpu_named
from unbroken.models.flops import Flops
from unbroken.storage import Location

log = logging.getLogger(__name__)


# How fast a step was, what it cost in memory, and now and then how the machine is doing.


_SECONDS_BETWEEN_SYSTEM_METRICS = 30


class Meter:
    def __init__(self, flops: Flops, world: World, peak_tflops: float | None, run: Location) -> None:
        self._flops = flops
        self._world = world
        self._on_gpu = world.device.type == "cuda"
        gpu = gpu_named(torch.cuda.get_device_name(world.device)) if self._on_gpu else None
        self._peak_tflops = peak_tflops or (gpu and gpu.tflops)
        self._disk = run.path if run.is_local else tempfile.gettempdir()
        self._system_due = 0.0
        psutil.cpu_percent()  # each call reports on the time since the last
        self.start()

    def start(self) -> None:
        self._done = 0.0
        self._waited = 0.0
        self._began = time.perf_counter()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats(self._world.device)

    def got_data(self) -> None:
        self._waited = time.perf_counter() - self._began

    def leave_out(self, seconds: float) -> None:
        self._began += seconds

    def count(self, pack: Pack, backward: bool) -> None:
        self._done += self._flops.of_pack(pack, backward)

    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def readings(self) -> dict[str, float]:
        """This rank's, for the step since `start`."""
        if self._on_gpu:
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {"flops": self._done, "peak_bytes": peak, "waited": self._waited}

    def metrics(self, readings: Mapping[str, list[float]], tokens: float) -> dict[str, float]:
        """Work out the step's speed and memory from every rank's `readings`."""
        seconds = self.seconds()
        tflops = fmean(readings["flops"]) / seconds / 1e12
        return {
            "step_seconds": seconds,
            "data_wait_seconds": max(readings["waited"]),
            "tokens_per_second": tokens / seconds,
            "tflops": tflops,
            **({"mfu": tflops / self._peak_tflops} if self._peak_tflops else {}),
            "peak_memory_gib": max(readings["peak_bytes"]) / GIB,
            **self._system(),
        }

    def _system(self) -> dict[str, float]:
        if not self._world.is_rank_zero or time.monotonic() < self._system_due:
            return {}
        self._system_due = time.monotonic() + _SECONDS_BETWEEN_SYSTEM_METRICS
        host = psutil.virtual_memory()
        metrics = {"cpu_percent": psutil.cpu_percent(), "host_memory_gib": (host.total - host.available) / GIB}
        with suppress(OSError):  # a gap in this curve is better than a failed step
            metrics["free_disk_gib"] = shutil.disk_usage(self._disk).free / GIB
        if self._on_gpu:
            free, total = torch.cuda.mem_get_info(self._world.device)
            metrics["gpu_memory_gib"] = (total - free) / GIB
        return {f"system/{name}": value for name, value in metrics.items()}


# Records a window of rank 0's steps with torch's profiler.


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
        except (OSError, LeaseLost) as error:
            log.warning("Cannot write the profile: %s", summarise(error))
