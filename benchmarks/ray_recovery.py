"""From a kill to the end of the next step on a Ray of two nodes, beside a start. Run it with `make ray-recovery`.

Most of a lost node's time is Ray Train's, which ends its workers and starts new ones.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

from measure import table

from tests.cluster.conftest import isolate
from tests.cluster.ray import ray_cluster
from tests.support import tiny
from tests.support.runs import Workshop

ROUNDS = 3


def seconds_to_a_step(job, run, began: float) -> float:
    """Wait for the first step of the first attempt that is ready after `began`."""
    job.until(lambda: any(event["time"] > began for event in run.events("ready")))
    first = run.events("restore")[-1]["step"] if run.events("restore") else 0
    job.until(lambda: (run.dir.status().step or 0) > first)
    return time.time() - began


def one_job(ray, shop: Workshop, name: str) -> dict[str, float]:
    run = shop.run(name)
    job = ray.submit(shop.file, "--workers=1:2", f"run_dir={shop.folder / name}", "train.max_steps=1000000")
    seconds = {"The job is submitted": seconds_to_a_step(job, run, time.time())}
    kills = {"A rank is killed": lambda: ray.ranks(2)[0].kill(), "A node is killed": lambda: ray.kill_node(2)}
    for event, kill in kills.items():
        time.sleep(10)  # for a snapshot
        began = time.time()
        kill()
        seconds[event] = seconds_to_a_step(job, run, began)
    assert [restore["source"] for restore in run.events("restore")] == ["memory", "peer"], job.log()
    return seconds


if __name__ == "__main__":
    isolate()
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        shop = Workshop(Path(folder), tiny.save_model("llama", Path(folder, "llama")))
        for number in range(ROUNDS):
            with ray_cluster() as ray:
                rounds.append(one_job(ray, shop, f"run-{number}"))
    times = {event: [each[event] for each in rounds] for event in rounds[0]}
    cold = median(times["The job is submitted"])
    rows = [
        [event, f"{median(each):.1f} ({min(each):.1f} to {max(each):.1f})", f"{median(each) / cold:.2f}"]
        for event, each in times.items()
    ]
    table(["Event", "Seconds", "Share of a start's"], rows)
