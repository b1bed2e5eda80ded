"""Layouts that trade memory for communication: they send what they say, and the run stays the same."""

import json
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.objectives.test_same_run import LORA, job, metrics_of
from tests.support import tiny
from tests.support.faults import before
from tests.support.runs import Workshop, assert_identical, assert_same_curve
from unbroken.engines import ddp
from unbroken.training.step import TrainStep

# Each of two ranks then has four micro-batches in a step.
ONE_BY_ONE = {"train.micro_batch_tokens": 1, "train.batch_size": 8, "train.max_steps": 3}


def _count_the_second_step(file, world):
    """Write down the elements that go through each kind of collective."""
    elements = Counter()
    steps = []

    def note(kind, *arguments, **options):
        tensors = [each for each in (*arguments, *options.values()) if torch.is_tensor(each)]
        if steps[-1:] == [2] and tensors[0].dtype == torch.float32 and tensors[0].ndim:
            elements[kind] += max(tensor.numel() for tensor in tensors)
            if world.is_rank_zero:
                file.write_text(json.dumps(elements))

    before(TrainStep, "step", lambda _, batches, step, *rest: steps.append(step))
    for kind in ("all_gather", "reduce_scatter"):
        for name in (f"{kind}_single", f"{kind}_into_tensor", f"{kind}_tensor"):
            if hasattr(dist, name):
                before(dist, name, partial(note, kind))
    before(dist, "all_reduce", partial(note, "all_reduce"))


@pytest.mark.parametrize(
    ("engine", "settings", "gathers", "reductions"),
    [("auto", {}, 0, 1), ("kept", {}, 1, 1), ("kept_weights", {}, 1, 4), ("frozen_whole", LORA, 8, 4)],
)
@pytest.mark.slow
def test_a_step_sends_what_trains_so_many_times_and_nothing_else(shop, engine, settings, gathers, reductions):
    counting = partial(_count_the_second_step, shop.folder / "sent")
    run = shop.run(settings=ONE_BY_ONE | settings).train(engine, 2, patch=counting)
    trained = run.events("ready")[0]["trainable_parameters"]
    sent = Counter(json.loads((shop.folder / "sent").read_text()))
    # FSDP2 pads the rows to a multiple of the ranks.
    assert sent["all_gather"] / trained == pytest.approx(gathers, rel=0.2)
    assert (sent["reduce_scatter"] + sent["all_reduce"]) / trained == pytest.approx(reductions, rel=0.2)


def test_by_default_a_model_that_fits_is_not_sharded_and_a_resume_keeps_that(shop):
    run = shop.run().train("auto", 2, stop_at=2).train("auto", 2)
    assert [event["shard_size"] for event in run.events("auto")] == [1, 1]


def test_setting_a_key_at_a_resume_overrules_what_was_chosen(shop):
    run = shop.run().train("auto", 2, stop_at=2).train("auto", 2, {"engine.shard_size": None})
    assert [event["shard_size"] for event in run.events("auto")] == [1, 2]
    assert_same_curve(run.lines(), shop.run("clean").train().lines())


@pytest.mark.slow
def test_keeping_weights_gathered_changes_no_bit(shop):
    settings = job(shop, "kto") | ONE_BY_ONE | {"eval.every_steps": 1}
    assert_identical(shop.run("kept", settings).train("kept_weights", 2), shop.run("plain", settings).train("fsdp", 2))


def _small_buckets(world):
    ddp.BUCKET_ELEMENTS = 2000


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.slow
def test_replicas_add_up_bucket_by_bucket_as_in_one_bucket(shop, precision):
    """Sums of two do not depend on their order. BERT's head is tied to its embeddings."""
    settings = job(shop, "mlm") | {"train.precision": precision, "train.micro_batch_tokens": 40}
    run = shop.run("small", settings).train("auto", 2, patch=_small_buckets)
    assert_identical(run, shop.run("one", settings).train("auto", 2))


@pytest.mark.parametrize(
    ("objective", "more"),
    [
        ("dpo", LORA | {"model.quantize": "nf4", "eval.every_steps": 1}),
        ("kto", {"model.freeze_layers": 1, "objective.reference_mode": "copy", "eval.every_steps": 1}),
        ("mlm", {"optimizer.name": "muon", "train.tile_tokens": 7}),
        ("causal", {"model.init": "scratch", "model.freeze_embeddings": True, "model.freeze_layers": 1}),
    ],
    ids=["qlora", "reference", "muon", "scratch"],
)
@pytest.mark.sample(2)
@pytest.mark.slow
def test_a_run_moved_through_them_keeps_its_curve(shop, objective, more):
    settings = job(shop, objective) | more | {"train.micro_batch_tokens": 40}
    run = shop.run(settings=settings).train("frozen_whole", 3, stop_at=1)
    run.train("auto", 3, stop_at=2, patch=_small_buckets).train("hsdp_kept", 4, stop_at=3)
    run.train("kept", 2, {"engine.replicate_frozen": True})
    assert_same_curve(run.lines(), (clean := shop.run("clean", settings).train()).lines(), metrics_of(clean))


@pytest.mark.slow
def test_divided_experts_may_be_kept_gathered_or_frozen_and_whole(tmp_path):
    shop = Workshop(tmp_path, tiny.save_model("mixtral", tmp_path / "model", router_aux_loss_coef=0.5))
    layout = {"engine.expert_parallel": 2, "engine.replicate_frozen": True, "train.micro_batch_tokens": 40}
    for name, settings in {"full": job(shop, "dpo"), "lora": LORA}.items():
        run = shop.run(name, settings).train("kept", 4, layout)
        assert_same_curve(run.lines(), shop.run(f"clean {name}", settings).train().lines())
