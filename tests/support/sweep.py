"""Harms the Nth storage call of a whole short run, and says whether the run then ends as the clean one does.

The run is `prepare`, training until a notice, the resume with its evaluation and export, and `export`. A phase may
stop with an error that names the storage's trouble. It is then started again, once the storage works.
"""

import builtins
import errno
import hashlib
import io
import os
import shutil
import signal
import time
import uuid
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.faults import before
from tests.support.ranks import on_ranks
from unbroken import Outcome, RunFailed, api, load_config, read_metrics
from unbroken.planning.preview import prepare_share
from unbroken.resilience.notices import Notices
from unbroken.runs import lease
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location, retries
from unbroken.training.attempt import run_attempt
from unbroken.training.step import TrainStep

# fail: that call alone fails. outage: so do all after it, until the phase has stopped. delay: it is slow.
# truncate: a read gives half of its bytes, and any other call takes effect but its answer is lost.
FAULTS = ("fail", "outage", "delay", "truncate")
PHASES = 4
CAUSE = "the harness cut this call"
_SYSTEM_CALLS = ("open", "stat", "scandir", "pread", "pwrite", "fsync", "rename", "replace", "unlink", "mkdir", "rmdir")


@dataclass
class Result:
    calls: list[int] = field(default_factory=list)
    harmed: list[str] = field(default_factory=list)
    stops: list[str] = field(default_factory=list)
    ending: dict = field(default_factory=dict)


class Sweep:
    """Runs the job of a `Workshop`, on its disk or in a `Bucket`. `calls` has each phase's number of storage calls.

    A harmed run begins at its harmed phase, from a copy of what the clean run had written by then.
    """

    def __init__(self, shop, bucket=None):
        self._shop, self._bucket = shop, bucket
        self._eval = shop.data("eval", shop.rows[:2])
        self._before, self.calls = [self._new_root()], []
        for phase in range(PHASES):
            self._before.append(self._copy_of(self._before[-1]))
            self._clean = self._run(self._before[-1], range(phase, phase + 1), None, ())
            self.calls += self._clean.calls

    def problem(self, fault, phase, numbers):
        """What went wrong when those calls of a phase were harmed, or None; and whether the phase stopped."""
        case = f"{fault} {phase} {list(numbers)}"
        root = self._copy_of(self._before[phase])
        try:
            result = self._run(root, range(phase, PHASES), fault, numbers)
        except Exception as error:
            return f"{case}: {type(error).__name__}: {error} {getattr(error, '__notes__', '')}", True
        if not self._bucket:
            shutil.rmtree(root)
        if differing := [name for name, value in self._clean.ending.items() if result.ending[name] != value]:
            return f"{case} {result.harmed}: {differing} differ", bool(result.stops)
        if untrue := [message for message in result.stops if CAUSE not in message or fault == "delay"]:
            return f"{case} {result.harmed}: it stopped with: {untrue[0]}", True
        return None, bool(result.stops)

    def _new_root(self):
        return self._bucket.url() if self._bucket else str(self._shop.folder / uuid.uuid4().hex[:8])

    def _copy_of(self, root):
        source, copy = Location.of(root), self._new_root()
        for file in source.files():
            (Location.of(copy) / file.path.removeprefix(f"{source.path}/")).write_bytes(file.read_bytes())
        return copy

    def _run(self, root, phases, fault, numbers):
        settings = {"run_dir": f"{root}/run", "data.cache": f"{root}/cache", "data.eval": self._eval, "data.workers": 1}
        settings |= {"model.overrides.num_hidden_layers": 1, "model.fast_path": False, "optimizer.weight_decay": 0}
        settings["train"] = {"max_steps": 3, "batch_size": 2}
        settings["checkpoint"] = {"every_steps": 1, "keep": 1, "retries": 1, "retry_seconds": 0.001}
        environment = self._bucket.environment if self._bucket else {}
        environment = environment | {"XDG_CACHE_HOME": str(self._shop.folder / uuid.uuid4().hex[:8])}
        config = load_config(self._shop.file, settings)
        return on_ranks(1, _run_phases, config, root, environment, phases, fault, numbers)[0]


class _Injector:
    """A call that repeats one of the last three on the same file, as in a loop or a retry, is not counted."""

    def __init__(self, fault, numbers, result):
        self._fault, self._numbers, self._result = fault, numbers, result
        self._latest, self.calls, self._is_down, self.is_off = deque(maxlen=3), 0, False, False

    def harm_for(self, call):
        """Count a call, and return the fault that is due for it."""
        if self.is_off:
            return None
        if self._is_down:
            return "fail"
        if call in self._latest:
            return None
        self._latest.append(call)
        self.calls += 1
        if self.calls not in self._numbers:
            return None
        self._result.harmed.append(call)
        self._is_down = self._fault == "outage"
        if self._fault == "delay":
            return time.sleep(0.1)
        return "truncate" if self._fault == "truncate" else "fail"

    def into_the_disk(self, root):
        def harmed(name, real):
            def call(target, *arguments, **options):
                path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fsdecode(target)
                harm = self.harm_for(f"{name} {path.removeprefix(root)}") if path.startswith(root) else None
                if harm == "truncate" and name == "pread":
                    return real(target, (arguments[0] + 1) // 2, arguments[1])
                if harm == "truncate" and name == "pwrite":
                    return real(target, arguments[0][: (len(arguments[0]) + 1) // 2], arguments[1])
                if harm == "truncate":
                    real(target, *arguments, **options)
                if harm:
                    raise OSError(errno.EIO, CAUSE, path)
                return real(target, *arguments, **options)

            return call

        for name in _SYSTEM_CALLS:
            setattr(os, name, harmed(name, getattr(os, name)))
        builtins.open = io.open = harmed("open", io.open)

    def into_s3(self):
        from botocore.exceptions import ClientError
        from s3fs import S3FileSystem
        from s3fs.errors import translate_boto_error

        real = S3FileSystem._call_s3

        async def call(fs, method, *arguments, **options):
            harm = self.harm_for(f"{method} {options.get('Key') or options.get('Prefix')}")
            if harm == "fail":
                answer = {"Error": {"Code": "503", "Message": CAUSE}, "ResponseMetadata": {"HTTPStatusCode": 503}}
                raise translate_boto_error(ClientError(answer, method))
            response = await real(fs, method, *arguments, **options)
            if harm and "Range" in options:
                response["Body"] = _Half(await response["Body"].read())
            elif harm:
                raise ConnectionResetError(errno.ECONNRESET, CAUSE)
            return response

        S3FileSystem._call_s3 = call
        S3FileSystem.retries = 1  # leave the retrying to us
        S3FileSystem.clear_instance_cache()


class _Half:
    def __init__(self, data):
        self._data = data[: len(data) // 2]

    async def read(self):
        return self._data

    def close(self):
        self._data = b""


def _run_phases(world, config, root, environment, phases, fault, numbers):
    os.environ.update(environment)
    retries.PATIENCE_SECONDS, retries._BACKOFF, lease.LEASE_SECONDS = 0, lambda _: 0, 0.01
    result, run_dir = Result(), RunDir.of(config.run_dir)
    injector = _Injector(fault, numbers, result)
    injector.into_the_disk(root) if run_dir.root.is_local else injector.into_s3()
    run_dir = RunDir.of(config.run_dir)
    notice = [2]
    before(
        TrainStep, "step", lambda self, batches, step, *rest: [step] == notice and os.kill(os.getpid(), signal.SIGTERM)
    )

    def train_until_the_notice():
        outcome = run_attempt(config, world, Notices().listen())
        was_off, injector.is_off = injector.is_off, True
        assert outcome is Outcome.FINISHED or run_dir.newest_step() == 2, "exit 75 with the step unsaved"
        injector.is_off = was_off

    def resume():
        notice.clear()
        assert run_attempt(config, world, Notices().listen()) is Outcome.FINISHED

    work = [lambda: prepare_share(config), train_until_the_notice, resume, lambda: api.export(config.run_dir)]
    for phase in phases:
        try:
            work[phase]()
        except (RunFailed, OSError) as error:
            result.stops.append(str(error))
            injector.is_off = True
            work[phase]()
        except Exception as error:
            error.add_note(f"after {result.harmed}")
            raise
        injector.is_off = True
    result.calls.append(injector.calls)
    if phases[-1] == PHASES - 1:
        result.ending = _ending(run_dir)
    return result


def _ending(run_dir):
    exports = [*run_dir.export.files(), *(run_dir.root / "exports").files()]
    names = {
        file.path.removeprefix(run_dir.root.path): file
        for file in exports
        if file.name not in ("README.md", ".unbroken")
    }
    checkpoint = run_dir.latest()
    return {
        "exports": {
            name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in names.items() if "/." not in name
        },
        "metrics": [(line["step"], line["loss"], line.get("eval_loss")) for line in read_metrics(str(run_dir.root))],
        "checkpoint": [file.header_crc32 for file in checkpoint.manifest.files],
        "set aside": [folder.name for folder in run_dir.checkpoints.children() if Path(folder.name).suffix],
        "state": run_dir.status().state,
    }
