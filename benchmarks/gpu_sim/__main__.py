"""Simulates training steps on H100s, with no GPU. It fails if a job does not fit, if a micro-batch waits for the
GPU, if a block does not compile whole, or if `unbroken plan` is more than 10% from the simulated peak.

It runs as rank 0 of any number, and Inductor compiles each graph as far as fusing and ordering its kernels. MFU counts
causal attention at half, and no recomputation. FlashAttention-3 and DDP on several ranks cannot be simulated.
`--json benchmarks/modelled.json` renews the figures that the tests and the GPU check compare with.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import synthetic
from measure import in_process, table

from gpu_sim import costs, preload, torchtitan
from gpu_sim.step import simulate
from tests.support import families
from unbroken.config.load import parse_override
from unbroken.gpus import GPUS

GIB = 2**30
PLAN_TOLERANCE = 0.1
PARTS = ("weights", "gradients", "optimizer", "reference", "activations", "in transit")


@dataclass(frozen=True)
class Case:
    """`job` is as in `synthetic.ON_ONE_GPU`, with one data-parallel rank's batch."""

    job: tuple
    ranks: int = 1
    changes: dict = field(default_factory=dict)
    gpu: str = "h100"


_NF4 = {"model.quantize": "nf4"}
_LORA = synthetic.ON_ONE_GPU["8B LoRA"][-1]
CASES = {name: Case(job) for name, job in synthetic.ON_ONE_GPU.items()} | {
    "1B pretraining, eager": Case(synthetic.ON_ONE_GPU["1B pretraining"], changes={"train.compile": False}),
    "1B pretraining, 24 GB": Case(synthetic.ON_ONE_GPU["1B pretraining"], ranks=2, gpu="rtx-4090"),
    "1B pretraining, DDP": Case(synthetic.ON_ONE_GPU["1B pretraining"], changes={"engine.name": "ddp"}),
    "8B pretraining": Case(("causal", "8B", 8, 2048, {}), ranks=8),
    "8B pretraining, length 8,192": Case(("causal", "8B", 2, 8192, {}), ranks=8),
    "8B pretraining, Muon": Case(("causal", "8B", 8, 2048, {}), ranks=8, changes={"optimizer.name": "muon"}),
    "Mixtral 8x7B": Case(("causal", "mixtral", 8, 2048, {}), ranks=64),
    "Qwen3.5 9B": Case(("causal", "qwen3_5", 8, 2048, {}), ranks=8),
    "Qwen3 30B-A3B": Case(("causal", "qwen3_moe", 8, 2048, {}), ranks=16),
    "8B QLoRA": Case(synthetic.ON_ONE_GPU["8B LoRA"], changes=_NF4),
    "8B QLoRA, 16 GB": Case(("causal", "8B", 4, 2048, _LORA), changes=_NF4, gpu="rtx-4080"),
    "70B QLoRA, 48 GB": Case(("causal", "70B", 2, 4096, _LORA), ranks=2, changes=_NF4, gpu="rtx-a6000"),
    "Qwen3 30B-A3B QLoRA, 48 GB": Case(("causal", "qwen3_moe", 4, 2048, _LORA), changes=_NF4, gpu="rtx-a6000"),
    "8B at 128k": Case(("causal", "8B", 1, 2**17, {}), ranks=8, changes={"engine.context_parallel": 8}),
    "8B at 1M": Case(("causal", "8B", 1, 2**20, {}), ranks=8, changes={"engine.context_parallel": 8}),
    "8B LoRA at 256k": Case(("causal", "8B", 1, 2**18, _LORA)),
    "GLM-4.5-Air": Case(("causal", "glm4_moe", 2, 4096, {}), ranks=64),
    "GLM-4.5-Air, experts on 8": Case(("causal", "glm4_moe", 2, 4096, {}), 64, {"engine.expert_parallel": 8}),
    "70B pretraining": Case(("causal", "70B", 4, 4096, {}), ranks=512, changes={"engine.shard_size": 64}),
}
# Enough layers for one of each kind, on enough ranks that activations are much of the peak. Few would fit a GPU whole.
_CUT = {"train.activation_checkpointing": False, "train.micro_batch_tokens": 8192}
_DEPTHS = {"gemma3": 6, "gemma4": 6, "nemotron_h": 8}
FAMILIES = {
    name: Case(("causal", name, 4, 2048, {}), 64, _CUT | {"model.overrides.num_hidden_layers": _DEPTHS.get(name, 4)})
    for name in families.TEXTS
}
SHORT = ("1B KTO", "Mixtral 8x7B")
PUBLISHED = "torchtitan's 8B"


def problems(name: str, result: dict, gpu: str) -> list[str]:
    found = [f"a micro-batch waits for the GPU: {place}" for place in sorted(set(result["syncs_in_micro_batches"]))]
    found += [f"it does not compile whole: {reason}" for reason in result["compile_failures"]]
    if name not in FAMILIES and result["peak"] + result["plan"]["reserve"] > GPUS[gpu].memory_gib * GIB:
        found.append(f"it does not fit on {gpu}")
    if abs(plan_error(result)) > PLAN_TOLERANCE:
        found.append(f"plan is {plan_error(result):+.0%} from its peak")
    return found


def plan_error(result: dict) -> float:
    """The reserve is for what is not a tensor, so it is on neither side."""
    return sum(result["plan"][part] for part in PARTS) / result["peak"] - 1


def print_tables(cases: dict[str, Case], results: dict[str, dict]) -> None:
    print(f"Everything below is modelled, with {costs.H100}.")
    table(
        ["Job", "GPUs", "Micro-batches", "Blocks recomputed", "Step, ms", "Tokens/s a GPU", "MFU"],
        (
            [
                name,
                f"{cases[name].ranks}",
                f"{r['micro_batches']} x {r['micro_batch_tokens']:,}",
                r["recomputed"],
                f"{1000 * r['step_seconds']:,.0f}",
                f"{r['tokens_per_second']:,.0f}",
                f"{r['mfu']:.1%}",
            ]
            for name, r in results.items()
        ),
    )
    table(
        ["GiB at the peak", *PARTS, "total", "`plan`"],
        (
            [
                name,
                *(f"{r['parts'].get(part, 0) / GIB:.1f}" for part in PARTS),
                f"{r['peak'] / GIB:.1f}",
                f"{plan_error(r):+.0%}",
            ]
            for name, r in results.items()
        ),
    )
    kinds = list(dict.fromkeys(kind for r in results.values() for kind in r["seconds"]))
    table(
        ["Share of the step", *kinds, "collectives, hidden"],
        (
            [
                name,
                *(f"{r['seconds'].get(kind, 0) / r['step_seconds']:.0%}" for kind in kinds),
                f"{r['collective_seconds'] / r['step_seconds']:.0%}",
            ]
            for name, r in results.items()
        ),
    )
    table(
        ["In one step", "Kernels", "TFLOP", "Traffic, GB", "Host syncs", "Graphs", "Collectives (GB)"],
        (
            [
                name,
                f"{r['kernels']:,}",
                f"{r['flops'] / 1e12:,.0f}",
                f"{r['traffic'] / 1e9:,.0f}",
                f"{r['syncs']}",
                f"{r['graphs']}",
                ", ".join(f"{n} {k} ({r['collective_bytes'][k] / 1e9:,.0f})" for k, n in r["collectives"].items()),
            ]
            for name, r in results.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="config keys for every job, as key=value")
    parser.add_argument("--job", action="append", choices=[*CASES, PUBLISHED, *FAMILIES], help="repeatable")
    parser.add_argument("--families", action="store_true", help="a few layers of each family, in place of the jobs")
    parser.add_argument("--short", action="store_true", help=f"only {', '.join(SHORT)}")
    parser.add_argument("--ranks", type=int, help="in place of each job's own")
    parser.add_argument("--gpu", choices=GPUS, help="for its memory; times are always an H100's")
    parser.add_argument("--json", type=Path, help="also write the modelled speed and memory to this file")
    arguments = parser.parse_args()
    names = arguments.job or (SHORT if arguments.short else [*CASES, PUBLISHED])
    if arguments.families:
        names = list(FAMILIES)
    overrides = dict(map(parse_override, arguments.overrides))
    cases = {
        name: Case(case.job, arguments.ranks or case.ranks, case.changes | overrides, arguments.gpu or case.gpu)
        for name, case in (CASES | FAMILIES).items()
        if name in names
    }
    if PUBLISHED in names:
        cases[PUBLISHED] = Case(torchtitan.JOB, torchtitan.RANKS, torchtitan.CHANGES)
    for name, case in cases.items():
        engine = case.changes.get("engine.name", "fsdp")
        if engine == "deepspeed" or (engine == "ddp" and case.ranks > 1):
            parser.error(f"{name}: DeepSpeed and DDP's reducer need a real GPU. Simulate fsdp, or ddp on one rank.")
    variables = preload.environment()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        jobs = synthetic.Jobs(Path(folder))
        written = {name: jobs.write(name, *case.job) for name, case in cases.items()}

        def run(name: str) -> None:
            case = cases[name]
            options = (case.changes, case.ranks, case.gpu, name == PUBLISHED)
            try:
                results[name] = in_process(simulate, written[name], *options, variables=variables)
            except ChildProcessError as error:  # the other jobs take minutes, and their results are still wanted
                crashes.append(f"{name}: {error}")

        results, crashes = {}, []
        list(pool.map(run, cases))
        results = {name: results[name] for name in cases if name in results}

    published = results.pop(PUBLISHED, None)
    print_tables(cases, results)
    if published:
        modelled, measured = published["tokens_per_second"], torchtitan.TOKENS_PER_SECOND
        print(
            f"\nOn torchtitan's eager 8B run the model gives {modelled:,.0f} tokens/s a GPU, and torchtitan measured "
            f"{measured:,}: an error of {modelled / measured - 1:+.0%}."
        )
    if arguments.json:
        keys = ("tokens_per_second", "mfu", "peak")
        figures = {name: {key: round(result[key], 3) for key in keys} for name, result in results.items()}
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")
    failures = crashes + [
        f"{name}: {each}" for name, result in results.items() for each in problems(name, result, cases[name].gpu)
    ]
    print("".join(f"\nFAILED {failure}" for failure in failures))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
