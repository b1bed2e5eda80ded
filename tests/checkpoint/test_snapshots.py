"""Snapshots on real ranks, whose nodes' memory this process holds as their agents would."""

import itertools
import os
import time
from contextlib import nullcontext
from functools import partial

import pytest

from tests.support import tiny
from tests.support.faults import address_space, before, spoil
from tests.support.ranks import KILLED
from tests.support.runs import assert_identical, assert_same_curve
from unbroken.checkpoint import memory, saver, snapshots, write
from unbroken.checkpoint.memory import NodeMemory
from unbroken.checkpoint.snapshots import complete_snapshots
from unbroken.checkpoint.snapshotter import Snapshotter
from unbroken.runs.recovery import save_snapshot
from unbroken.training.checkpoints import AgentHandle
from unbroken.training.step import TrainStep

EVERY_TWO = {"checkpoint.snapshot_every_steps": 2}
DROPOUT = {"model.overrides.attention_dropout": 0.1}


class Nodes:
    """Each letter of a layout is one rank's node."""

    def __init__(self, launch="one"):
        self.memories = {name: NodeMemory(launch, name) for name in "abc"}

    def handles(self, layout):
        slots = {name: iter(self.memories[name].slots(layout.count(name))) for name in set(layout)}
        return [AgentHandle(next(slots[name])) for name in layout]

    def lose(self, name):
        self.memories[name].close()

    def held(self):
        return [each.held() for each in self.memories.values()]

    def store(self, folder, slots):
        for each, own in zip(self.memories.values(), slots, strict=True):
            each.store(folder, own)

    def steps(self):
        return [snapshot.step for snapshot in complete_snapshots(self.held())]


@pytest.fixture
def nodes():
    held = Nodes()
    yield held
    for name in "abc":
        held.lose(name)


@pytest.fixture(scope="module")
def clean(module_shop):
    return module_shop.run("clean").train(ranks=2)


def _die_in(step, also, world):
    """All ranks die in that step, once the snapshots that they have begun are complete."""
    takers = []
    before(Snapshotter, "take", lambda self, state: takers.append(self))

    def die(self, batches, number, *rest):
        if number == step:
            for taker in takers[-1:]:
                taker.wait()
            world.any(done=True)
            os._exit(KILLED)

    before(TrainStep, "step", die)
    if also:
        also(world)


def kill(run, nodes, layout, step, engine="fsdp", also=None, changes=None):
    with pytest.raises(ChildProcessError):
        run.train(engine, len(layout), changes, patch=partial(_die_in, step, also), handles=nodes.handles(layout))


def finish(run, nodes, layout, engine="fsdp", **options):
    run.train(engine, len(layout), handles=nodes.handles(layout), **options)
    return [(event["step"], event["source"], event["lost_steps"]) for event in run.events("restore")]


@pytest.mark.parametrize("engine", ["fsdp", "zero3", "ddp"])
def test_ranks_continue_from_memory_bit_for_bit_and_save_at_once(shop, nodes, engine):
    run = shop.run(settings=EVERY_TWO | DROPOUT)
    kill(run, nodes, "aa", 6, engine)
    assert (run.checkpoints(), nodes.steps()) == ([], [4, 2])
    assert finish(run, nodes, "aa", engine) == [(4, "memory", 1)]
    assert run.checkpoints() == [4, 6]
    assert_identical(run, shop.run("clean", DROPOUT).train(engine, 2))


@pytest.mark.parametrize(("lost", "layout"), [("a", "bc"), ("b", "ac")])
def test_a_spare_takes_a_lost_nodes_place_bit_for_bit(shop, nodes, clean, lost, layout):
    run = shop.run(settings=EVERY_TWO)
    kill(run, nodes, "ab", 5)
    nodes.lose(lost)
    assert finish(run, nodes, layout) == [(4, "peer", 0)]
    assert_identical(run, clean)


def test_snapshots_go_to_other_ranks_and_engines_through_one_loss_after_another(shop, nodes, clean):
    run = shop.run(settings={"checkpoint.snapshot_every_steps": 1})
    kill(run, nodes, "abc", 3)
    nodes.lose("b")
    kill(run, nodes, "aac", 5, "zero3")
    assert finish(run, nodes, "a", "ddp") == [(2, "peer", 0), (4, "peer", 0)]
    assert_same_curve(run.lines(), clean.lines())


@pytest.mark.slow
def test_without_a_copy_of_every_part_the_checkpoint_is_used(shop, nodes, clean):
    run = shop.run(settings=EVERY_TWO).train(ranks=2, stop_at=1)
    kill(run, nodes, "abc", 5)
    nodes.lose("a")
    nodes.lose("b")
    assert finish(run, nodes, "c")[-1] == (1, "storage", 3)
    assert_same_curve(run.lines(), clean.lines())


def _die_inside_the_snapshot_of_step_4(world):
    publish = memory.publish

    def publish_or_die(slot, size, record):
        if world.rank == 1 and b'"step":4' in record:
            os._exit(KILLED)
        publish(slot, size, record)

    memory.publish = publish_or_die


@pytest.mark.slow
def test_a_kill_inside_a_snapshot_leaves_the_one_before_and_so_does_one_inside_the_next_starts_first(
    shop, nodes, clean
):
    run = shop.run(settings=EVERY_TWO)
    for _ in range(2):
        kill(run, nodes, "aa", 6, also=_die_inside_the_snapshot_of_step_4)
        assert nodes.steps() == [2]
    assert finish(run, nodes, "aa")[-1][0] == 2
    assert_identical(run, clean)


@pytest.mark.slow
def test_a_damaged_snapshot_is_done_without(shop, nodes, clean):
    run = shop.run(settings=EVERY_TWO).train(ranks=2, stop_at=1)
    kill(run, nodes, "aa", 5)
    _, slot = complete_snapshots(nodes.held())[0].places[1]
    with open(slot, "r+b") as file:
        file.seek(os.path.getsize(slot) // 2)
        file.write(b"damage")
    assert finish(run, nodes, "aa")[-1] == (1, "storage", 3)
    assert_identical(run, clean)


def test_a_snapshot_is_stale_once_another_command_has_had_the_run(shop, nodes):
    run = shop.run(settings=EVERY_TWO)
    kill(run, nodes, "a", 5)
    kill(run, Nodes("another"), "a", 6, changes={"optimizer.lr": 0.1})
    assert save_snapshot(str(run.folder), nodes, None) is None
    assert finish(run, nodes, "a")[-1] == (0, "storage", 5)


@pytest.mark.slow
def test_a_snapshot_is_stale_once_the_run_has_gone_back_without_it(shop, nodes):
    run = shop.run(settings=EVERY_TWO)
    kill(run, nodes, "a", 5)
    kill(run, nodes, "b", 2)
    assert finish(run, nodes, "ab")[-1] == (0, "storage", 1)


def test_a_snapshot_of_other_data_is_not_used(shop, nodes):
    run = shop.run(settings=EVERY_TWO)
    kill(run, nodes, "a", 5)
    shop.data("train", shop.rows[::-1])
    assert finish(run, nodes, "a") == [(0, "storage", 4)]


@pytest.mark.slow
def test_a_rollback_passes_over_the_snapshots_that_it_rules_out(shop, nodes):
    settings = {"resilience.max_bad_steps": 2, "checkpoint.every_steps": 2, "train.max_steps": 8}
    diverge = partial(spoil, {5, 6}, float("nan"))
    run = shop.run(settings=settings | {"checkpoint.snapshot_every_steps": 1})
    assert [source for _, source, _ in finish(run, nodes, "aa", patch=diverge)] == ["storage"]
    assert_identical(run, shop.run("without", settings).train(ranks=2, patch=diverge))


def test_the_best_step_is_kept_though_the_kill_came_before_its_checkpoint(shop, nodes):
    settings = {"data.holdout": 0.2, "eval.every_steps": 4, "checkpoint.keep_best": "eval_loss", "checkpoint.keep": 1}
    run = shop.run(settings=EVERY_TWO | settings | {"eval.every_epoch": False})
    kill(run, nodes, "a", 5, also=_never_commit)
    kill(run, nodes, "a", 6, also=_never_commit)
    assert nodes.steps() == [4]
    assert finish(run, nodes, "a")[-1] == (4, "memory", 1)
    assert 4 in [event["step"] for event in run.events("save")]


def _never_commit(world):
    before(saver, "commit", lambda *_: time.sleep(60))


def test_the_agents_save_what_the_ranks_left_and_any_command_continues_from_it(shop, nodes, clean):
    run = shop.run(settings=EVERY_TWO)
    kill(run, nodes, "ab", 6)
    nodes.lose("a")
    assert save_snapshot(str(run.folder), nodes, None) == 4
    assert save_snapshot(str(run.folder), nodes, None) is None
    assert_identical(run.train(ranks=2), clean)
    assert run.events("restore")[-1]["step"] == 4


@pytest.mark.slow
def test_muons_snapshot_goes_to_other_ranks_with_each_parameters_own_kinds_of_state(shop, nodes):
    settings = EVERY_TWO | {"optimizer.name": "muon"}
    run = shop.run(settings=settings)
    kill(run, nodes, "aab", 5)
    assert finish(run, nodes, "ab", "zero3") == [(4, "memory", 0)]
    assert_same_curve(run.lines(), shop.run("whole", settings).train().lines())


@pytest.mark.slow
def test_a_snapshot_goes_from_one_division_of_tokens_and_experts_to_another(shop, nodes):
    settings = EVERY_TWO | {"model.path": tiny.save_model("mixtral", shop.folder / "mixture")}
    run = shop.run(settings=settings | {"engine.expert_parallel": 2, "engine.context_parallel": 2})
    kill(run, nodes, "aabb", 5)
    nodes.lose("b")
    assert finish(run, nodes, "aac", changes={"engine.expert_parallel": 3}) == [(4, "peer", 0)]
    assert_same_curve(run.lines(), shop.run("whole", settings).train().lines())


@pytest.mark.slow
def test_an_adapters_snapshot_holds_only_what_trains(shop, nodes):
    run = shop.run(settings=EVERY_TWO | {"model.lora.r": 2})
    kill(run, nodes, "a", 3)
    assert all("lora" in name for name in complete_snapshots(nodes.held())[0].manifest.tensors)
    assert finish(run, nodes, "a") == [(2, "memory", 0)]
    assert_identical(run, shop.run("clean", {"model.lora.r": 2}).train())


def _at_every_chance(world):
    snapshots.SECONDS_AT_RISK = 0
    snapshots.SHARE = 1e9
    before(Snapshotter, "readings", Snapshotter.wait)  # so that each job ends with its step


def _at_no_cost_that_a_step_can_pay(world):
    _at_every_chance(world)
    snapshots.SHARE = 1e-12


def test_auto_takes_them_and_counts_their_cost_against_the_goodput(shop, nodes, clean):
    run = shop.run().train(ranks=2, patch=_at_every_chance, handles=nodes.handles("ab"))
    assert nodes.steps() == [5, 4]  # slots are reserved after steps 1 and 3
    (spent,) = run.events("snapshot_stalls")
    results = run.json("train_results.json")
    assert spent["snapshots"] == 3
    assert results["snapshot_stall_seconds"] == spent["seconds"] > 0
    assert results["snapshot_slowdown_seconds"] == spent["slowdown_seconds"]
    in_steps = sum(run.curve("step_seconds"))
    assert results["useful_seconds"] == pytest.approx(in_steps - spent["slowdown_seconds"], abs=1e-3)
    assert_identical(run, clean)


def test_auto_takes_no_page_before_the_steps_have_paid_for_it(shop, nodes):
    handles = nodes.handles("aa")
    shop.run().train(ranks=2, patch=_at_no_cost_that_a_step_can_pay, handles=handles)
    assert not any(memory.allocated_bytes(slot) for agent in handles for slot in agent.slots.all)


def _with_credit_at_once(world):
    _at_no_cost_that_a_step_can_pay(world)
    snapshots._LONGEST_DELAY = 0


def test_only_a_restarted_run_gets_a_snapshot_on_credit_and_only_one(shop, nodes):
    run = shop.run().train(stop_at=2, patch=_with_credit_at_once, handles=nodes.handles("a"))
    assert nodes.steps() == []
    run.train(patch=_with_credit_at_once, handles=nodes.handles("a"))
    assert nodes.steps() == [4]


def _send_only_records(world):
    def check(self, outgoing, incoming):
        assert not any(message.untyped_storage().nbytes() == self._mapped[self._own[0]].size for message in outgoing)

    before(Snapshotter, "_trade", check)


@pytest.mark.parametrize(
    ("engine", "first", "lost", "then"), [("auto", "ab", "a", "bc"), ("hsdp", "aabb", "b", "aacc")]
)
@pytest.mark.slow
def test_a_replica_on_another_node_makes_the_copy_itself(shop, nodes, engine, first, lost, then):
    run = shop.run(settings=EVERY_TWO)
    kill(run, nodes, first, 5, engine, also=_send_only_records)
    nodes.lose(lost)
    assert finish(run, nodes, then, engine) == [(4, "peer", 0)]
    assert_identical(run, shop.run("whole").train(engine, len(first)))


def _with_little_memory(world):
    _at_every_chance(world)
    write.free_bytes = lambda: 2**10 if world.rank else 2**40


def test_they_are_off_on_all_ranks_if_one_node_is_short_of_memory(shop, nodes, clean):
    run = shop.run().train(ranks=2, patch=_with_little_memory, handles=nodes.handles("ab"))
    assert (nodes.steps(), run.events("snapshots")) == ([], [])
    (off,) = run.events("snapshots_off")
    assert "on b they would need" in off["message"]
    assert_identical(run, clean)


def _refuse_the_second_pair_of_slots(world):
    """The kernel refuses, as it does when other threads have taken the address space since the check."""
    map_slot, calls = memory.map_slot, itertools.count()

    def limited(slot, size):
        with address_space(spare=0) if next(calls) == 2 else nullcontext():
            return map_slot(slot, size)

    if world.rank == 1:
        memory.map_slot = limited


def test_a_slot_that_cannot_be_mapped_later_turns_them_off_on_all_ranks_and_the_newest_stays(shop, nodes, clean):
    run = shop.run(settings=EVERY_TWO)
    run.train(ranks=2, patch=_refuse_the_second_pair_of_slots, handles=nodes.handles("ab"))
    (off,) = run.events("snapshots_off")
    assert "Cannot allocate memory" in off["message"]
    assert nodes.steps() == [2]
    assert "snapshots" not in run.dir.events.summary().latest
    assert_identical(run, clean)
