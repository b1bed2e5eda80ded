"""`unbroken audit` computes recorded steps again, on whatever ranks it has, and changes nothing."""

import json
import shutil
from functools import partial

import pytest
import torch

import unbroken
from tests.support import tiny
from tests.support.ranks import on_ranks
from unbroken import UserError
from unbroken.cli import main
from unbroken.engines.optimizer import ShardedOptimizer
from unbroken.training import same_bits
from unbroken.training.audit import audit

SAME_BITS = {
    "train.deterministic": True,
    "train.micro_batch_tokens": 40,
    "train.precision": "bf16",
    "model.overrides": {"attention_dropout": 0.1},
    "checkpoint.every_steps": 3,
}


@pytest.fixture(scope="module")
def run(module_shop):
    return module_shop.run("run", SAME_BITS).train("fsdp", 3)


def files_of(run):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in run.folder.rglob("*") if file.is_file()}


def exit_code(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["audit", *map(str, arguments)])
    return ending.value.code


def audit_of(world, folder, step):
    return audit(folder, step, world, False)


def one_bit_off_in(step, world):
    """Flip the last bit of one weight on the last rank, in a step's update."""
    update = ShardedOptimizer.update
    calls = []

    def faulty(self, weights, *arguments):
        update(self, weights, *arguments)
        calls.append(None)
        if len(calls) == step and world.rank == world.size - 1:
            weights[1].values.view(torch.int32)[0] ^= 1

    ShardedOptimizer.update = faulty


def on_another_device(world):
    same_bits._device_kind = lambda device: "Abacus"


def test_one_process_audits_a_run_of_three_and_leaves_it_as_it_is(run, capsys):
    before = files_of(run)
    assert unbroken.audit(run.folder, 2) == unbroken.Audit(1, 2, True, {})
    assert exit_code(run.folder) == 0
    assert "Steps 4 to 6 match the record in every bit." in capsys.readouterr().out
    assert files_of(run) == before


def test_several_ranks_audit_it_too(run):
    assert on_ranks(2, audit_of, str(run.folder), 4) == [unbroken.Audit(4, 4, True, {})] * 2


def test_it_names_the_first_step_that_differs(shop, capsys):
    run = shop.run("run", SAME_BITS).train("fsdp", 2, patch=partial(one_bit_off_in, 5))
    assert exit_code(run.folder, "--step", 6) == 1
    assert "Step 5 is the first that differs from the record" in capsys.readouterr().out
    assert unbroken.audit(run.folder, 4).matches


def test_it_follows_changed_settings_added_data_and_a_moved_folder(shop):
    run = shop.run("run", SAME_BITS | {"checkpoint.every_steps": 1, "checkpoint.keep": 1, "train.max_steps": 2})
    sources = [{"path": shop.data("train", shop.rows)}, {"path": shop.data("more", tiny.completion_rows(9, seed=3))}]
    later = {"optimizer.lr": 1e-3, "train.max_steps": 6, "data.train": sources, "data.add_sources": True}
    run.train("auto").train("auto", changes=later)
    assert run.checkpoints() == [2, 6]
    moved = shutil.move(run.folder, shop.folder / "moved")
    assert [unbroken.audit(moved, step) for step in (2, 5)] == [
        unbroken.Audit(1, 2, True, {}),
        unbroken.Audit(3, 5, True, {}),
    ]
    shutil.rmtree(moved / "checkpoints/step-00000002")
    with pytest.raises(UserError, match="settings changed after step 2, and it has no checkpoint"):
        unbroken.audit(moved, 5)


def test_it_works_on_a_store(shop):
    run = shop.run(f"memory://{shop.folder.name}/run", SAME_BITS)
    unbroken.train(run.config())
    assert unbroken.audit(run.folder, 5) == unbroken.Audit(4, 5, True, {})


def test_a_step_without_a_digest_is_refused_with_the_cause(shop):
    run = shop.run("run", SAME_BITS | {"checkpoint.keep": 1})
    run.train("auto", changes={"train.deterministic": False}, stop_at=2).train("zero2", 2, stop_at=4).train("auto")
    with pytest.raises(UserError, match=r"Step 2 has no digest, because it did not run with train\.deterministic"):
        unbroken.audit(run.folder, 2)
    with pytest.raises(UserError, match="Step 3 has no digest, because DeepSpeed adds"):
        unbroken.audit(run.folder, 3)
    with pytest.raises(UserError, match="has taken steps 1 to 6, and 7 is not"):
        unbroken.audit(run.folder, 7)
    assert unbroken.audit(run.folder) == unbroken.Audit(5, 6, True, {})


def test_another_kind_of_device_is_recorded_and_explains_a_difference(shop):
    run = shop.run("run", SAME_BITS).train("auto", stop_at=2).train("auto", patch=on_another_device)
    assert [(event["step"], event["key"], event["new"]) for event in run.events("change")] == [(2, "device", "Abacus")]
    lines = run.lines()
    lines[3]["digest"] += 1
    (run.folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = unbroken.audit(run.folder, 5)
    assert (result.step, result.matches) == (4, False)
    assert "That need not be a fault: device was Abacus" in str(result)


def test_other_data_is_refused_and_does_not_pass_for_a_fault(shop):
    run = shop.run("run", SAME_BITS).train("auto")
    shop.data("train", shop.rows[::-1])
    for step in (2, 5):
        with pytest.raises(UserError, match=r"data\.train no longer holds what it did"):
            unbroken.audit(run.folder, step)


def test_a_runs_own_objective_needs_trust(shop):
    run = shop.run("run", SAME_BITS | {"objective.name": "tests.engines.test_same_bits:Noisy"}).train("auto")
    with pytest.raises(UserError, match="--trust-remote-code"):
        unbroken.audit(run.folder)
    assert unbroken.audit(run.folder, trust_remote_code=True).matches
