"""The drill: a job, the faults that it is given, and what is concluded from them."""

import filecmp
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from unbroken import clock
from unbroken.checkpoint.format import MANIFEST, committed, folder_of, folders
from unbroken.config import Config, dump_config
from unbroken.errors import RunFailed, UserError, did_you_mean
from unbroken.storage import Location
from unbroken.tracking.events import Events
from unbroken.tracking.metrics import Metrics

# A real `unbroken train` in a scratch folder, seen from outside: by its processes and its files.


# If this variable is set, the last rank gets a result wrong once the file that it names has appeared.
FAULT_FILE = "UNBROKEN_DRILL_FAULT"


class DrillJob:
    def __init__(self, config: Config, ranks: int, spare_nodes: int | None = None) -> None:
        self.folder = Path(config.run_dir)
        self.cache = Path(config.data.cache_url)
        self.ranks = ranks
        self._file = self.folder.with_suffix(".yaml")
        self._log = self.folder.with_suffix(".log")
        self.fault_file = self.folder.with_suffix(".fault")
        self._file.write_text(dump_config(config), encoding="utf-8")
        self.start(spare_nodes)

    def start(self, spare_nodes: int | None = None, overrides: Sequence[str] = (), is_bad: bool = False) -> None:
        """Start the job. With a number of `spare_nodes`, each rank is a node of a cluster on this machine.

        If its last node `is_bad`, that gets a result wrong once `fault_file` is there.
        """
        command = [sys.executable, "-m", "unbroken", "train", str(self._file), f"--nproc={self.ranks}"]
        if spare_nodes is not None:
            command[2:] = ["unbroken.launch.drill.cluster", str(self.ranks), str(spare_nodes), str(self._file)]
        command += overrides
        environment = os.environ | {FAULT_FILE: str(self.fault_file)} if is_bad else None
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
        )
        self._console_closed = threading.Event()
        self._tee = threading.Thread(target=self._copy_to_log, args=(self._process.stdout, self._console_closed))
        self._tee.start()

    def close_console(self) -> None:
        """Stop reading the job's output, as `tee` does on Ctrl+C."""
        self._console_closed.set()
        self._tee.join()

    def running(self) -> bool:
        return self._process.poll() is None

    def wait(self, *expected: int) -> int:
        code = self._process.wait()
        self.close_console()
        if code not in expected:
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-12:])
            if code == 2:
                raise UserError(ending.rpartition("error: ")[2])
            raise RunFailed(f"The drill's {self.folder.name} run exited with {code}. Its log ends:\n{ending}")
        return code

    def kill(self) -> None:
        """The ranks die with their launcher."""
        self._process.kill()
        self._process.wait()
        self.close_console()

    def until(self, condition: Callable[[], object]) -> bool:
        """Wait for something to be so. False if the job ends first."""
        while self.running():
            if condition():
                return True
            time.sleep(0.003)
        return False

    def step(self) -> int:
        metrics = self.folder / "metrics.jsonl"
        if metrics.exists():
            return metrics.read_bytes().count(b"\n")
        return 0

    def metrics(self) -> list[dict[str, Any]]:
        return list(Metrics(Location.of(self.folder)).read())

    def events(self, name: str) -> list[dict[str, Any]]:
        return [event for event in Events(Location.of(self.folder)).read() if event["event"] == name]

    def signal_rank(self, rank: int, number: int) -> None:
        with suppress(ProcessLookupError):  # it has just finished
            os.kill(self.events("start")[-1]["processes"][rank][1], number)

    def kill_last_node(self) -> None:
        """Kill the last rank's agent, which takes the rank and the node's memory with it."""
        with suppress(psutil.NoSuchProcess):  # it has just finished
            os.kill(psutil.Process(self.events("start")[-1]["processes"][-1][1]).ppid(), signal.SIGKILL)

    def _copy_to_log(self, console: IO[bytes], closed: threading.Event) -> None:
        with console, self._log.open("ab", buffering=0) as log:
            while True:
                is_last_look = closed.is_set()
                if select.select([console], [], [], 0.05)[0] and (text := os.read(console.fileno(), 1 << 20)):
                    log.write(text)
                elif is_last_look:
                    return
                else:
                    closed.wait(0.01)


# What the drill does to a job. All of it is done from outside, with signals and files, though a bad node is a stand-in.


SAVE_EVERY = 3
# The first step's snapshot is known to be on another node once the second's has begun.
_STEPS_TO_A_COPY = 3

# A fault returns a remark if it did not land as its name says.
Fault = Callable[[DrillJob, random.Random], str | None]


def notice(job: DrillJob, rng: random.Random) -> None:
    if _preempt(job, rng):
        job.start()


def kill_in_a_step(job: DrillJob, rng: random.Random) -> None:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGKILL)


def kill_in_a_save(job: DrillJob, rng: random.Random) -> str | None:
    root = Location.of(job.folder / "checkpoints")
    newest = max(folders(root), default=0)
    if not job.until(lambda: max(folders(root), default=0) > newest):
        return "no save came"
    job.signal_rank(0, signal.SIGKILL)  # the rank that would commit
    if (list(folders(root).values())[-1] / MANIFEST).exists():
        return "the save had just committed"
    return None


def stopped_rank(job: DrillJob, rng: random.Random) -> None:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGSTOP)


def corrupted_shard(job: DrillJob, rng: random.Random) -> str | None:
    if not _preempt(job, rng):
        return None
    checkpoints = committed(Location.of(job.folder / "checkpoints"))
    if len(checkpoints) > 1:
        shard = max((file for file in checkpoints[-1].children() if file.name != MANIFEST), key=Location.size)
        with open(shard.path, "r+b") as file:
            place = file.seek(rng.randrange(shard.size()))
            flipped = bytes([file.read(1)[0] ^ 0x10])
            file.seek(place)
            file.write(flipped)
    job.start()
    if len(checkpoints) > 1:
        return None
    return "there was no earlier checkpoint, so nothing was corrupted"


def closed_console(job: DrillJob, rng: random.Random) -> None:
    job.close_console()
    notice(job, rng)


def storage_outage(job: DrillJob, rng: random.Random) -> str | None:
    """Put files in the place of the next checkpoints' folders, until a save has failed."""
    root = Location.of(job.folder / "checkpoints")
    failures = len(job.events("save_failed"))
    first = job.step() + SAVE_EVERY
    obstacles = [Path(folder_of(root, step).path) for step in range(first, first + 2 * SAVE_EVERY)]
    obstacles = [path for path in obstacles if not path.exists()]
    for path in obstacles:
        path.touch()
    has_failed = job.until(lambda: len(job.events("save_failed")) > failures)
    for path in obstacles:
        if path.is_file():
            path.unlink()
    if has_failed:
        return None
    return "no save came"


def damaged_data(job: DrillJob, rng: random.Random) -> str | None:
    """Zero the prepared tokens, which are the drill's own copy."""
    sizes = {file: file.stat().st_size for file in job.cache.glob("prepared/*/*.tokens")}
    for file, size in sizes.items():
        file.write_bytes(bytes(size))
    if job.until(lambda: any(file.read_bytes().strip(b"\0") for file in sizes)):
        return None
    return "the tokens were not prepared again"


def lost_node(job: DrillJob, rng: random.Random) -> None:
    job.kill_last_node()


def spread_over_nodes(job: DrillJob, rng: random.Random) -> None:
    """Start the job again as a cluster with a spare node, and let it take snapshots."""
    readies = len(job.events("ready"))
    if _preempt(job, rng):
        step = job.step()
        job.start(spare_nodes=1, overrides=["checkpoint.snapshot_every_steps=1"])
        job.until(lambda: len(job.events("ready")) > readies and job.step() >= step + _STEPS_TO_A_COPY)


def wrong_result(job: DrillJob, rng: random.Random) -> str | None:
    left_out = len(job.events("left_out"))
    job.fault_file.touch()
    if job.until(lambda: len(job.events("left_out")) > left_out):
        return job.events("left_out")[-1]["message"]
    return "no node was left out"


def take_in_a_bad_node(job: DrillJob, rng: random.Random) -> None:
    """Start the job again as a cluster with a spare node, and have it check every micro-batch."""
    readies = len(job.events("ready"))
    if _preempt(job, rng):
        step = job.step()
        job.start(spare_nodes=1, overrides=["resilience.recheck=1"], is_bad=True)
        job.until(lambda: len(job.events("ready")) > readies and job.step() > step)


def another_rank_count(job: DrillJob, rng: random.Random) -> None:
    if _preempt(job, rng):
        job.ranks = job.ranks // 2 or 2
        job.start()


def _preempt(job: DrillJob, rng: random.Random) -> bool:
    job.signal_rank(rng.randrange(job.ranks), signal.SIGTERM)
    return job.wait(0, 75) == 75


FAULTS: dict[str, Fault] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        notice,
        closed_console,
        kill_in_a_step,
        kill_in_a_save,
        stopped_rank,
        corrupted_shard,
        storage_outage,
        damaged_data,
        lost_node,
        wrong_result,
        another_rank_count,
    )
}
# What must be done before a fault can strike. It is no part of the recovery's time.
PREPARATIONS = {"lost-node": spread_over_nodes, "wrong-result": take_in_a_bad_node}
# The faults that the ranks live through.
WITHOUT_A_RESTART = ("storage-outage", "damaged-data")


# The drill's two runs, and what it concludes from them.


RESHAPE = "another-rank-count"
WRONG_RESULT = "wrong-result"
_STEPS_BETWEEN_FAULTS = 6
_ROWS_IN_OWN_DATA = 5000
# Relative, on loss and gradient norm, once the rank count has changed. Half precision has no promised bound.
_TOLERANCES = {"torch.float32": (1e-4, 1e-3), "torch.bfloat16": (2e-2, 1e-1), "torch.float16": (2e-2, 1e-1)}


@dataclass(frozen=True)
class FaultResult:
    """One fault: the step that it came after, the steps that were replayed, and the seconds until the next step."""

    fault: str
    step: int
    lost_steps: int | None
    recovery_seconds: float | None
    remark: str | None


@dataclass(frozen=True)
class Report:
    results: list[FaultResult]
    findings: list[str]
    passed: bool


def drill(
    config: Config, faults: list[str], ranks: int, seed: int, folder: Path | None, say: Callable[[str], None]
) -> Report:
    """Run a short copy of the job through faults, and compare it with a clean one.

    Faults come in a seeded order, but a change of rank count comes last, since bit-identity may end with it.
    """
    for name in faults:
        if name not in FAULTS:
            raise UserError(f"--fault: {name} is none of {', '.join(FAULTS)}.{did_you_mean(name, FAULTS)}")
    if WRONG_RESULT in faults and not (config.same_bits and ranks > 1):
        raise UserError(f"--fault: {WRONG_RESULT} is caught only with train.deterministic: true, on two ranks or more.")
    rng = random.Random(seed)
    faults = sorted(rng.sample(faults, len(faults)), key=lambda name: name == RESHAPE)
    steps = _STEPS_BETWEEN_FAULTS * (len(faults) + 2)
    with ExitStack() as stack:
        if folder is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unbroken-drill-")))
        elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"--keep: {folder} is not an empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        if "damaged-data" in faults:
            config = _with_own_data(config, folder / "cache")

        say(f"Clean run: {steps} steps on {ranks} ranks")
        clean = DrillJob(_short_copy(config, folder / "clean", steps, config.resilience.hang_seconds), ranks)
        stack.callback(clean.kill)
        clean.wait(0)
        slowest = max(line["step_seconds"] for line in clean.metrics())
        faulty = DrillJob(_short_copy(config, folder / "faulty", steps, 3 + 3 * slowest), ranks)
        stack.callback(faulty.kill)
        results = []
        for number, name in enumerate(faults, 1):
            say(f"Fault {number} of {len(faults)}: {name}")
            results.append(_strike(faulty, name, number * _STEPS_BETWEEN_FAULTS - rng.randrange(SAVE_EVERY), rng))
        faulty.wait(0)
        return _compare(clean, faulty, results, config.same_bits)


def _with_own_data(config: Config, cache: Path) -> Config:
    """Prepare the start of the data apart, since the user's own cache must not be damaged."""
    limit = min(config.data.limit or _ROWS_IN_OWN_DATA, _ROWS_IN_OWN_DATA)
    return config.model_copy(update={"data": config.data.model_copy(update={"cache": str(cache), "limit": limit})})


def _short_copy(config: Config, run_dir: Path, steps: int, hang_seconds: float | None) -> Config:
    settings = config.model_dump(mode="json")
    settings["run_dir"] = str(run_dir)
    settings["data"] |= {"eval": None, "holdout": None}
    settings |= {"tracking": {}, "export": {}, "library": None, "eval": {}}  # a drill must publish nothing
    settings["history"] = []
    # Without deterministic kernels, a GPU's atomics would change the last bits.
    settings["train"] |= {"max_steps": steps, "deterministic": config.train.deterministic or "kernels"}
    if config.optimizer.warmup_steps:
        settings["optimizer"]["warmup_steps"] = min(config.optimizer.warmup_steps, steps // 4)
    settings["checkpoint"] = {"every_steps": SAVE_EVERY, "keep": 2}
    settings["checkpoint"]["snapshot_every_steps"] = config.checkpoint.snapshot_every_steps
    settings["resilience"] |= {
        "hang_seconds": hang_seconds,
        "time_limit_minutes": None,
        "cloud": None,
        "max_restarts": 3,
    }
    return Config.model_validate(settings)


def _strike(job: DrillJob, name: str, step: int, rng: random.Random) -> FaultResult:
    if not job.until(lambda: job.step() >= step):
        return FaultResult(name, job.step(), None, None, "the run had ended")
    if prepare := PREPARATIONS.get(name):
        prepare(job, rng)
    readies = len(job.events("ready"))
    struck_at = clock.now()
    step = job.step()
    remark = FAULTS[name](job, rng)
    if name in WITHOUT_A_RESTART:
        answered_at = job.step()
        has_restarted = job.until(lambda: job.step() > answered_at) and len(job.events("ready")) > readies
        if remark:
            return FaultResult(name, step, None, None, remark)
        if not has_restarted:
            return FaultResult(name, step, 0, clock.now() - struck_at, None)
    if not job.until(lambda: len(job.events("ready")) > readies):
        return FaultResult(name, step, None, None, remark or "the run had ended")
    restores = [event for event in job.events("restore") if event["time"] >= struck_at - 1e-3]
    resumed_at = restores[-1]["step"] if restores else 0
    job.until(lambda: job.step() > resumed_at)
    return FaultResult(name, step, sum(event["lost_steps"] for event in restores), clock.now() - struck_at, remark)


def _compare(clean: DrillJob, faulty: DrillJob, results: list[FaultResult], same_bits: bool) -> Report:
    expected = clean.metrics()
    lines = faulty.metrics()
    ready = clean.events("ready")[0]
    reshaped = faulty.ranks != clean.ranks and not same_bits
    exact = faulty.events("restore")[-1]["step"] if reshaped else len(expected)
    checks = {
        f"each of the {len(expected)} steps saw the same data, once": _column(lines, "step", "tokens", "position")
        == _column(expected, "step", "tokens", "position"),
        f"loss and gradient norm are identical to step {exact}": _column(lines[:exact], "loss", "grad_norm")
        == _column(expected[:exact], "loss", "grad_norm"),
        "no step was lost to a notice": not any(
            r.lost_steps for r in results if r.fault in ("notice", "closed-console")
        ),
        "every fault landed before the run ended": all(result.lost_steps is not None for result in results),
    }
    notes = []
    if not reshaped:
        files = [file.name for file in (clean.folder / "export").glob("*.safetensors")]
        same, _, _ = filecmp.cmpfiles(clean.folder / "export", faulty.folder / "export", files, shallow=False)
        checks["the exported weights are bit-identical"] = same == files != []
    elif ready["layout_matters"]:
        notes.append("not compared: the curves after the rank count changed, since dropout or a router loss is on")
    else:
        for metric, bound in zip(("loss", "grad_norm"), _TOLERANCES[ready["dtype"]], strict=True):
            pairs = zip(lines[exact:], expected[exact:], strict=False)
            gap = max((_gap(ours[metric], theirs[metric]) for ours, theirs in pairs), default=0.0)
            checks[f"on {faulty.ranks} ranks, {metric} is within {bound:g} (off by {gap:.1e})"] = gap <= bound
    findings = [f"{'yes' if held else 'NO'}: {claim}" for claim, held in checks.items()]
    return Report(results, findings + notes, all(checks.values()))


def _column(lines: list[dict[str, Any]], *names: str) -> list[list[Any]]:
    return [[line[name] for name in names] for line in lines]


def _gap(ours: float | None, theirs: float | None) -> float:
    if ours == theirs:
        return 0.0
    if ours is not None and theirs:
        return abs(ours / theirs - 1)
    return float("inf")
