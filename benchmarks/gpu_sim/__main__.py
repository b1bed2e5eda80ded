"""Simulates training steps on GPUs, with no GPU. It fails if a job does not fit, if a micro-batch waits for the GPU, if
a block does not compile whole, if `unbroken plan` is more than 10% from the simulated peak, or, with --sweep, if `auto`
is more than 5% behind another setting.

It runs as rank 0 of any number, and Inductor compiles each graph as far as fusing and ordering its kernels. MFU counts
causal attention at half, and no recomputation. DeepSpeed and DDP's reducer cannot be simulated.
`--json benchmarks/modelled.json` renews the figures that the GPU check compares with.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from gpu_sim import preload

if __name__ == "__main__":
    preload.restart_with_fake_device()  # before torch is imported, which takes seconds

from gpu_sim import report, runner
from gpu_sim.cases import CASES, FAMILIES, Case
from gpu_sim.published import PUBLISHED
from unbroken.config.load import parse_override
from unbroken.gpus import GPUS

EVERY_CASE = CASES | {name: run.case for name, run in PUBLISHED.items()} | FAMILIES


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="config keys for every job, as key=value")
    parser.add_argument("--job", action="append", choices=EVERY_CASE, metavar="NAME", help="repeatable")
    parser.add_argument("--published", action="store_true", help="only the published runs")
    parser.add_argument("--families", action="store_true", help="a few layers of each family, in place of the jobs")
    parser.add_argument("--sweep", action="store_true", help="also look for settings that beat `auto`")
    parser.add_argument("--whole", action="store_true", help="trace every block, and not a few that stand for the rest")
    parser.add_argument("--ranks", type=int, help="in place of each job's own")
    parser.add_argument("--gpu", choices=GPUS, help="in place of each job's own")
    parser.add_argument("--network-gbps", type=float, help="what a node sends to the others, in place of each job's")
    parser.add_argument("--results", type=Path, help="keep each result in this folder, and skip jobs that have one")
    parser.add_argument("--json", type=Path, help="also write the modelled speed and memory to this file")
    return parser.parse_args()


def chosen_cases(arguments: argparse.Namespace) -> dict[str, Case]:
    names = list(arguments.job or ())
    for wanted, group in ((arguments.published, PUBLISHED), (arguments.families, FAMILIES)):
        if wanted:
            names += group
    overrides = dict(map(parse_override, arguments.overrides))
    cases = {}
    for name in names or [*CASES, *PUBLISHED]:
        case = EVERY_CASE[name]
        machine = replace(
            case.machine,
            gpu=GPUS.get(arguments.gpu, case.machine.gpu),
            network_gbps=arguments.network_gbps or case.machine.network_gbps,
        )
        case = replace(case, ranks=arguments.ranks or case.ranks, changes=case.changes | overrides, machine=machine)
        engine = case.changes.get("engine.name", "fsdp")
        if engine == "deepspeed" or (engine == "ddp" and case.ranks > 1):
            sys.exit(f"{name}: DeepSpeed and DDP's reducer need a real GPU. Simulate fsdp, or ddp on one rank.")
        cases[name] = case
    return cases


def main() -> None:
    arguments = parse()
    results = {}
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.results or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name, case in chosen_cases(arguments).items():
            file = folder / f"{name}.json"
            sweeps = arguments.sweep and name in CASES
            is_done = file.exists() and (not sweeps or "rivals" in json.loads(file.read_text()))
            if not is_done and not runner.simulate_in_a_fork(name, case, file, sweeps, arguments.whole):
                failures.append(f"{name}: the simulation crashed")
                continue
            results[name] = json.loads(file.read_text())
            failures += [f"{name}: {problem}" for problem in report.problems(name, results[name])]
            print(f"{name}: simulated in {results[name]['core_seconds']:.0f} s", file=sys.stderr)

    report.print_all(results)
    if arguments.json:
        keys = ("tokens_per_second", "mfu", "peak")
        ours = {name: result for name, result in results.items() if name not in PUBLISHED}
        figures = {name: {key: round(result[key], 3) for key in keys} for name, result in ours.items()}
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")
    print("".join(f"\nFAILED {failure}" for failure in failures))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
