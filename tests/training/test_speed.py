"""What the speed rests on, counted rather than timed."""

import gc
import gzip
import json
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

from tests.support import tiny
from tests.support.faults import before
from tests.support.runs import assert_identical, assert_same_curve
from unbroken.engines.optimizer import ShardedOptimizer
from unbroken.gpus import gpu_named
from unbroken.models.scorer import Scorer
from unbroken.training import step

ROWS = {"causal": tiny.completion_rows, "mlm": tiny.text_rows, "dpo": tiny.pair_rows, "kto": tiny.vote_rows}


def job(shop, objective):
    model = tiny.save_model("bert", shop.folder / "bert") if objective == "mlm" else shop.model
    return {"objective.name": objective, "model.path": model, "data.train": shop.data(objective, ROWS[objective](42))}


class Waits(TorchDispatchMode):
    """The operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        masked = "index" in str(function) and any(getattr(i, "dtype", None) == torch.bool for i in _indices(arguments))
        if masked or any(
            name in str(function) for name in ("_local_scalar_dense", "nonzero", "masked_select", "equal")
        ):
            self.seen.append(str(function))
        return function(*arguments, **(options or {}))


def _indices(arguments):
    return arguments[1] if len(arguments) > 1 and isinstance(arguments[1], list) else []


def _forbid_waits(world):
    """From a step's first micro-batch to its optimizer."""
    mode = Waits()
    before(
        step.TrainStep,
        "_forward_and_backward",
        lambda self, each, whole, *_: each is not whole.micro_batches[0] or mode.__enter__(),
    )

    def check(*_, **__):
        if _get_current_dispatch_mode() is mode:  # the last check of the weights is no step
            mode.__exit__(None, None, None)
        assert mode.seen == []

    before(ShardedOptimizer, "step", check)


@pytest.mark.parametrize("objective", ROWS)
@pytest.mark.slow
def test_no_micro_batch_waits_for_the_device(shop, objective):
    run = shop.run(settings=job(shop, objective) | {"train.micro_batch_tokens": 100, "train.max_steps": 2})
    assert run.train(ranks=2, patch=_forbid_waits).curve("step") == [1, 2]


def _count_flops(file, world):
    take_step = step.TrainStep.step

    def counted(*arguments):
        with FlopCounterMode(display=False) as counter:
            metrics = take_step(*arguments)
        file.write_text(str(counter.get_total_flops()))
        return metrics

    step.TrainStep.step = counted


@pytest.mark.parametrize(("objective", "lora"), [("causal", None), ("causal", {"r": 2}), ("kto", None)])
def test_the_reported_flops_are_those_that_torch_counts(shop, objective, lora):
    wide = tiny.save_model("llama", shop.folder / "wide", hidden_size=128, intermediate_size=2048)
    settings = job(shop, objective) | {"model.path": wide, "model.lora": lora, "train.max_steps": 1}
    run = shop.run(settings=settings | {"tracking.peak_tflops": 0.5}).train(
        patch=partial(_count_flops, shop.folder / "n")
    )
    (line,) = run.lines()
    assert line["tflops"] * line["step_seconds"] * 1e12 == pytest.approx(int((shop.folder / "n").read_text()), rel=0.02)
    assert line["mfu"] == 2 * line["tflops"]
    assert line["tokens_per_second"] == line["tokens"] / line["step_seconds"]
    assert 0 < line["data_wait_seconds"] < line["step_seconds"]
    assert 0.1 < line["peak_memory_gib"] < line["system/host_memory_gib"]


def test_a_gpu_is_known_by_its_drivers_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "NVIDIA L4", "NVIDIA L40S"]
    assert [gpu_named(name)[:2] for name in names] == [(79, 989), (79, 756), (39, 312), (22, 121), (44, 362)]
    assert not gpu_named("Tesla T4").has_bf16
    assert gpu_named("Quadro P400") is None


def _log_frozen_calls(file, world):
    def log(scorer, pack, *_, **__):
        if not torch.is_grad_enabled():
            with file.open("a") as output:
                print(pack.sequences, file=output)

    before(Scorer, "forward", log)


def test_the_reference_scores_a_pair_once_however_many_epochs_it_comes_in(shop):
    settings = {"objective.name": "dpo", "data.train": shop.data("pairs", tiny.pair_rows(14))}
    run = shop.run(settings=settings).train(patch=partial(_log_frozen_calls, shop.folder / "calls"))
    assert sum(map(int, (shop.folder / "calls").read_text().split())) == 2 * 14
    assert_same_curve(run.lines(), shop.run("copy", settings | {"objective.reference_mode": "copy"}).train().lines())


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_shared_prompts_give_the_plain_paths_gradients(shop, objective):
    other = str(tiny.save_model("llama", shop.folder / "other", seed=5, initializer_range=0.125))
    settings = job(shop, objective) | {"objective.reference": other, "train.max_steps": 1}
    fast, plain = (shop.run(str(f), settings | {"model.fast_path": f}).train() for f in (True, False))
    gradients = [{key: value for key, value in run.state().items() if key[0] == "exp_avg"} for run in (fast, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-7)
    assert (
        fast.curve("tflops")[0] * fast.curve("step_seconds")[0]
        < plain.curve("tflops")[0] * plain.curve("step_seconds")[0]
    )


@pytest.mark.slow
def test_selective_recomputation_and_profiling_change_nothing(shop):
    settings = {"train.activation_checkpointing": "selective", "tracking.profile_steps": [2, 3]}
    run = shop.run(settings=settings).train(ranks=2)
    assert_identical(run, shop.run("clean").train(ranks=2))
    trace = json.loads(gzip.decompress((run.folder / "profiles/steps-2-3.json.gz").read_bytes()))
    assert "aten::mm" in {event["name"] for event in trace["traceEvents"]}
    assert "aten::mm" in (run.folder / "profiles/steps-2-3.txt").read_text()


def _log_collections(folder, world):
    steps = []
    before(
        step.TrainStep,
        "step",
        lambda self, batches, number, *rest: steps.append([[] for _ in range(5000 * world.rank)]),
    )

    def log(phase, details):
        if phase == "start" and 0 < len(steps) < 6:
            with (folder / f"gc-{world.rank}").open("a") as file:
                print(len(steps), file=file)

    gc.callbacks.append(log)


def test_garbage_is_collected_at_the_same_steps_on_every_rank(shop):
    shop.run().train(ranks=2, patch=partial(_log_collections, shop.folder))
    assert [(shop.folder / f"gc-{rank}").read_text().split() for rank in (0, 1)] == [list("12345")] * 2
