"""Times a restart and `status` for a run of a million steps and 300 kept checkpoints, and for one a tenth as old.

It needs `minio` on PATH. moto would not do: it walks every key of a bucket to answer any listing.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.support import tiny
from tests.support.aged import age
from tests.support.bucket import s3_server
from tests.support.ranks import on_ranks
from tests.support.runs import Workshop
from unbroken import Config
from unbroken.distributed import World
from unbroken.resilience.notices import Notices
from unbroken.runs.run_dir import RunDir
from unbroken.training.attempt import run_attempt

ROUNDS = 5


def timed(world: World, config: Config, environment: dict, what: str) -> float:
    """A restart is timed from the attempt's start until it is ready for a step, and leaves."""
    os.environ.update(environment)
    notices = Notices()
    notices.received.append("the benchmark")
    run_dir = RunDir.of(config.run_dir)
    run_dir.root.exists()  # which connects
    began = time.perf_counter()
    run_attempt(config, world, notices) if what == "restart" else run_dir.status()
    return time.perf_counter() - began


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as name, s3_server(Path(name, "objects")) as bucket:
        shop = Workshop(Path(name), tiny.save_model("llama", Path(name, "llama")))
        requests = []
        bucket.on_request = lambda data: requests.append(data[:4]) if b" HTTP/1.1\r\n" in data[:2000] else None
        for store in ("disk", "S3"):
            for steps, checkpoints in ((100_000, 30), (1_000_000, 300)):
                run = shop.run(bucket.url() if store == "S3" else str(steps), {"train.max_steps": 10**7})
                run.train(stop_at=1, patch=bucket.connect)
                age(run.dir, steps, checkpoints)
                run.train(stop_at=steps + 1, patch=bucket.connect)
                cells = [store, f"{steps:,}", str(checkpoints)]
                for what in ("restart", "status"):
                    requests.clear()
                    seconds = [on_ranks(1, timed, run.config(), bucket.environment, what)[0] for _ in range(ROUNDS)]
                    cells += [f"{median(seconds):.3f} s", json.dumps(len(requests) // ROUNDS) if requests else ""]
                rows.append(cells)
    heads = ["Store", "Steps", "Checkpoints", "Restart", "Its requests", "`status`", "Its requests"]
    print(*(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows)), sep="\n", file=sys.stderr)
