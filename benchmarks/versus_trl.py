"""Times unbroken beside the peer's settings: same model, same rows, fp32, on the CPU, taking turns.

Each turn is a fresh process, with one step that is not timed and three that are, reference passes included. Tokens
leave out padding and count a shared prompt once, and a packed side is scaled to the same tokens. "Of that rate" is the
operations that unbroken needs, over a side's time, as a share of this machine's rate on large matrix products. Memory
is the process's peak, which for unbroken includes a checkpoint and the export. Two ranks get one turn and a core each.

The losses are not comparable for MLM, whose masks differ, or for KTO in micro-batches, over which TRL takes its KL
term. For a mixture, TRL adds the balancing loss to its `loss`.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import in_process, table
from sides import ours, peer

COMPILED = "unbroken, compiled"
ENGINES = {
    "FSDP2": ({"engine.name": "fsdp"}, {"fsdp": True}),
    "ZeRO-3": ({"engine.name": "deepspeed"}, {"deepspeed": str(Path(__file__).with_name("peer_zero3.json"))}),
}


def settings(job: dict) -> dict[str, tuple[int, dict]]:
    least = smallest(job)
    small = f"micro-batches of {least}"
    found = {"one padded batch": (job["batch_size"], {}), small: (least, {})}
    if job["objective"] in ("causal", "mlm"):
        found[f"micro-batches of {job['batch_size'] // 4}"] = (job["batch_size"] // 4, {})
    else:
        found[f"{small}, precomputed"] = (least, {"precompute_ref_log_probs": True})
    if job["name"] in ("SFT", "SFT, mixture"):  # a hybrid's packed examples would leak into each other on a CPU
        found["packing"] = (1, {"packing": True, "gradient_accumulation_steps": 2})
    return found | {f"{small}, recomputed": (least, {"gradient_checkpointing": True})}


def smallest(job: dict) -> int:
    return 2 if job["objective"] == "kto" else 1  # TRL refuses 1 for KTO


def matmul_rate() -> dict:
    """The best of some fp32 products of a few sizes, in TFLOP/s."""
    import torch

    rates = []
    for size in (512, 1024, 2048) * 8:
        a, b = torch.randn(2, size, size)
        began = time.perf_counter()
        a @ b
        rates.append(2 * size**3 / (time.perf_counter() - began) / 1e12)
    return {"tflops": max(rates)}


def our_turn(job: dict, changes: dict, ranks: int = 1) -> dict:
    with tempfile.TemporaryDirectory() as shared:
        return in_process(ours, job, changes, shared, ranks=ranks)


def rows(job: dict, turns: dict[str, list[dict]], tflops: float) -> list[list[str]]:
    """A side whose steps hold other tokens is scaled to ours."""
    first = turns["unbroken"][0]
    times = {
        side: [r["seconds"] * first["tokens"] / r.get("tokens", first["tokens"]) for r in turns[side]] for side in turns
    }
    lines = []
    for side, results in turns.items():
        seconds, losses = median(times[side]), results[0].get("losses")
        spread = f" ({min(times[side]):.1f} to {max(times[side]):.1f})" if len(results) > 1 else ""
        comparable = losses and job["objective"] != "mlm" and side != "unbroken"
        gap = f"{max(abs(a / b - 1) for a, b in zip(losses, first['losses'], strict=True)):.0e}" if comparable else ""
        ratio, share = (
            seconds / median(times["unbroken"]),
            first["tera_flops"] * first.get("ranks", 1) / seconds / tflops,
        )
        peak = median(result["peak_mib"] for result in results)
        figures = [
            f"{seconds:.1f}{spread}",
            f"{ratio:.2f}",
            f"{first['tokens'] / seconds:,.0f}",
            f"{share:.0%}",
            f"{peak:,.0f}",
        ]
        wait = f"{max(r['waited'] / r['seconds'] for r in results):.3%}" if side == "unbroken" else ""
        lines.append([job["name"], side, *figures, gap, wait])
    return lines


def alone(job: dict, rounds: int, tflops: float, compiles: bool) -> list[list[str]]:
    """The first round finds the peer's fastest setting. Only that one is compiled, and run again."""
    turns = {"unbroken": [our_turn(job, {})]}
    contenders = settings(job)
    turns |= {name: [in_process(peer, job, *setting)] for name, setting in contenders.items()}
    pace = {n: turns[n][0]["seconds"] / turns[n][0].get("tokens", turns["unbroken"][0]["tokens"]) for n in contenders}
    fastest = min(pace, key=pace.get)
    micro_batch, options = contenders[fastest]
    for number in range(rounds):
        if number:
            turns["unbroken"].append(our_turn(job, {}))
            turns[fastest].append(in_process(peer, job, micro_batch, options))
        if compiles:
            turns.setdefault(COMPILED, []).append(our_turn(job, {"train.compile": True}))
            compiled = in_process(peer, job, micro_batch, options | {"torch_compile": True})
            turns.setdefault(f"{fastest}, compiled", []).append(compiled)
    return rows(job, turns, tflops)


def sharded(job: dict, tflops: float) -> list[list[str]]:
    lines = []
    for engine, (changes, options) in ENGINES.items():
        turns = {"unbroken": [our_turn(job, changes, ranks=2) | {"ranks": 2}]}
        try:
            turns[f"micro-batches of {smallest(job)}"] = [in_process(peer, job, smallest(job), options, ranks=2)]
        except ChildProcessError as error:
            print(f"The peer fails at {job['name']} under {engine}: {str(error).splitlines()[-1]}", file=sys.stderr)
        lines += [[name, f"{side}, {engine}", *rest] for name, side, *rest in rows(job, turns, tflops)]
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with wikitext2_valid.txt, openai_dpo.jsonl and kto_messages_label.json"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", help="such as DPO; default: all")
    parser.add_argument("--ranks", nargs="+", type=int, choices=(1, 2), default=(1, 2))
    parser.add_argument("--eager", action="store_true", help="compile neither side")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import jobs

    with tempfile.TemporaryDirectory() as name:
        files = (
            arguments.data / file for file in ("wikitext2_valid.txt", "openai_dpo.jsonl", "kto_messages_label.json")
        )
        chosen = [job for job in jobs.build(Path(name), *files) if job["name"] in (arguments.jobs or [job["name"]])]
        tflops = in_process(matmul_rate)["tflops"]
        print(f"Matrix products run at {1000 * tflops:.0f} GFLOP/s.")
        heads = ["Job", "Side", "Seconds", "Relative", "Tokens/s", "Of that rate", "Peak MiB", "Loss gap", "Data wait"]
        if 1 in arguments.ranks:
            table(heads, (row for job in chosen for row in alone(job, arguments.rounds, tflops, not arguments.eager)))
        if 2 in arguments.ranks:
            table(heads, (row for job in chosen for row in sharded(job, tflops)))


if __name__ == "__main__":
    main()
