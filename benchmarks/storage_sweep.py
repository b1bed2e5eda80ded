"""Harms every storage call of a whole short run in turn, in each way, on a disk and on S3. Run it with `make sweep`.

A call that repeats one of the last three is not counted. Faults that a run should ride out are dealt to every twelfth
call of one run. The number of calls varies a little, since some are made by the clock.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.support import tiny
from tests.support.bucket import s3_server
from tests.support.runs import Workshop
from tests.support.sweep import FAULTS, Sweep

# Where the run is expected to ride out every call's fault, one run harms every so-manieth call. If it stops or goes
# wrong, each of those calls gets a run of its own.
_APART = 12
_RIDDEN_OUT = {"disk": ["delay"], "s3": ["delay", "fail", "truncate"]}


def harm_each(sweep: Sweep, fault: str, phase: int, numbers: range) -> list[tuple[str | None, bool]]:
    result = sweep.problem(fault, phase, numbers)
    if len(numbers) == 1 or result == (None, False):
        return [result] * len(numbers)
    return [sweep.problem(fault, phase, [number]) for number in numbers]


def cases(sweep: Sweep, together: bool, every: int) -> list[tuple[int, range]]:
    if together:
        return [
            (phase, range(n, calls + 1, _APART))
            for phase, calls in enumerate(sweep.calls)
            for n in range(1, _APART + 1, every)
        ]
    return [(phase, range(n, n + 1)) for phase, calls in enumerate(sweep.calls) for n in range(1, calls + 1, every)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=list(_RIDDEN_OUT), default=list(_RIDDEN_OUT))
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--every", type=int, default=1, help="run only every Nth case")
    parser.add_argument("--minio", action="store_true", help="use MinIO, which is quicker than moto")
    arguments = parser.parse_args()
    problems = []
    say = partial(print, sep="\n", file=sys.stderr, flush=True)
    say("| Store | Fault | Calls harmed | Ran through | Stopped and resumed | Lost or changed |", "|---" * 6 + "|")
    for store in arguments.stores:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            bucket = None
            if store == "s3":
                bucket = stack.enter_context(s3_server(folder / "objects" if arguments.minio else None))
            sweep = Sweep(Workshop(folder, tiny.save_model("llama", folder / "llama")), bucket)
            pool = stack.enter_context(ThreadPoolExecutor(os.cpu_count()))
            for fault in arguments.faults:
                work = cases(sweep, fault in _RIDDEN_OUT[store], arguments.every)
                runs = [pool.submit(harm_each, sweep, fault, phase, numbers) for phase, numbers in work]
                results = [result for run in runs for result in run.result()]
                found = [problem for problem, _ in results if problem]
                stopped = sum(stop for problem, stop in results if not problem)
                through = len(results) - len(found) - stopped
                say(f"| {store} | {fault} | {len(results)} | {through} | {stopped} | {len(found)} |", *found)
                problems += found
    sys.exit(bool(problems))
