"""Harms every storage call of a whole short run in turn, in each way, on a disk and on S3. Run it with `make sweep`."""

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

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--every", type=int, default=1, help="harm only every Nth call")
    parser.add_argument("--first", type=int, default=1, help="the first call to harm")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    problems = []
    print("| Store | Fault | Calls harmed | Ran through | Stopped and resumed | Lost or changed |", file=sys.stderr)
    print("|---" * 6 + "|", file=sys.stderr)
    for store in arguments.stores:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            bucket = stack.enter_context(s3_server()) if store == "s3" else None
            sweep = Sweep(Workshop(folder, tiny.save_model("llama", folder / "llama")), bucket)
            pool = stack.enter_context(ThreadPoolExecutor(arguments.jobs))
            for fault in arguments.faults:
                numbers = range(arguments.first, sweep.clean.calls + 1, arguments.every)
                results = list(pool.map(partial(sweep.problem, fault), numbers))
                found = [problem for problem, _ in results if problem]
                stopped = sum(stop for problem, stop in results if not problem)
                through = len(results) - len(found) - stopped
                row = f"| {store} | {fault} | {len(results)} | {through} | {stopped} | {len(found)} |"
                print(row, *found, sep="\n", file=sys.stderr, flush=True)
                problems += found
    sys.exit(bool(problems))
