"""The work that must not grow with the ranks: host collectives in a step, and loading and exporting."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tests.support.faults import before
from tests.support.runs import assert_identical, assert_same_curve
from unbroken.checkpoint.read import Checkpoint
from unbroken.models.build.meta_model import Architecture
from unbroken.models.weights import tensor_files, write
from unbroken.models.weights.base import ScratchWeights
from unbroken.models.weights.pretrained import PretrainedWeights
from unbroken.models.weights.tensor_files import TensorFiles
from unbroken.storage import StagingFolder
from unbroken.training.attempt import Attempt
from unbroken.training.step import TrainStep


def _note(folder, world, text):
    with (folder / f"notes-{world.rank}").open("a") as file:
        print(text, file=file)


def notes(folder):
    """Each rank's lines."""
    return [file.read_text().splitlines() for file in sorted(folder.glob("notes-*"))]


def _note_host_sums(folder, world):
    def note(tensor, *_, async_op=False, **__):
        if tensor.dtype == torch.float64:
            _note(folder, world, "background" if async_op and tensor.ndim == 1 else "blocking")

    before(dist, "all_reduce", note)
    before(TrainStep, "step", lambda *_: _note(folder, world, "step"))


def test_a_step_has_two_sums_on_the_host_behind_the_devices_queue_and_ends_in_one_blocking_sum(shop):
    shop.run(settings={"eval.every_epoch": False}).train(ranks=2, patch=partial(_note_host_sums, shop.folder))
    steps = " ".join(notes(shop.folder)[0]).split("step")
    # The denominators, the barrier before the update, and the metrics.
    assert [step.split() for step in steps[1:-1]] == [["background", "background", "blocking"]] * 5


def _note_initialised(folder, world):
    before(ScratchWeights, "_initialise", lambda self, path: _note(folder, world, path))
    before(Attempt, "_finish", lambda *_: _note(folder, world, "export"))


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 3), ("zero3", 3), ("hsdp", 4), ("ddp", 2)])
@pytest.mark.slow
def test_each_tensor_is_initialised_on_one_rank_and_as_on_one_process(shop, engine, ranks):
    settings = {"model.init": "scratch", "train.max_steps": 1, "optimizer.lr": 0}
    run = shop.run(settings=settings).train(engine, ranks, patch=partial(_note_initialised, shop.folder))
    made = [lines[: lines.index("export")] for lines in notes(shop.folder)]
    weights, expected = (
        {name: value for (kind, name), value in each.state().items() if kind == "weight"}
        for each in (run, shop.run("alone", settings).train())
    )
    assert sorted(f"{path}.weight" for paths in made for path in paths) == sorted(weights)
    assert max(map(len, made)) - min(map(len, made)) <= 1
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def _note_reads(folder, world):
    before(Checkpoint, "read", lambda self, name, start, stop, kind: _note(folder, world, stop - start))
    before(Attempt, "_finish", lambda *_: setattr(Checkpoint, "read", read))


read = Checkpoint.read


@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 3), ("hsdp", 4)])
@pytest.mark.slow
def test_replicas_read_a_checkpoint_once_between_them(shop, engine, ranks):
    run = shop.run().train(engine, ranks, stop_at=2).train(engine, ranks, patch=partial(_note_reads, shop.folder))
    elements = [sum(map(int, lines)) for lines in notes(shop.folder)]
    assert sum(elements) == sum(tensor.numel() for tensor in run.state().values())
    assert (len(elements), max(elements) < 0.45 * sum(elements)) == (ranks, True)
    assert_identical(run, shop.run("clean").train(engine, ranks))


def test_a_range_of_fused_experts_reads_only_its_own_and_opens_the_file_once(tmp_path, monkeypatch):
    folder = tiny.save_model("mixtral", tmp_path)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    expected = AutoModelForCausalLM.from_pretrained(folder).get_parameter(name).detach().flatten()
    source = PretrainedWeights(Architecture(tiny.config("mixtral")).meta_model(), TensorFiles(folder))
    calls = Counter()
    for owner, method in ((TensorFiles, "whole"), (tensor_files, "safe_open")):
        monkeypatch.setattr(owner, method, getattr(owner, method))
        before(owner, method, lambda *_, method=method: calls.update([method]))
    expert = len(expected) // 12
    start, stop = 9 * expert + 5, 11 * expert - 5
    assert torch.equal(source.read(name, start, stop), expected[start:stop])
    assert calls == {"whole": 4, "safe_open": 1}  # two experts' gates and ups


def _note_weight_files(folder, world):
    write.MAX_FILE_BYTES = 20000
    before(StagingFolder, "open", lambda self, name: name.startswith("model-") and _note(folder, world, name))


def test_the_ranks_divide_the_exports_files(shop):
    run = shop.run().train(ranks=2, patch=partial(_note_weight_files, shop.folder))
    files = sorted((run.folder / "export").glob("*.safetensors"))
    assert notes(shop.folder) == [[file.name for file in files[rank::2]] for rank in (0, 1)]
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "export")
    assert sum(len(load_file(file)) for file in files) == len(list(exported.parameters()))
    for name, parameter in exported.named_parameters():
        assert torch.equal(parameter, run.state()["weight", name])


def _note_held(folder, world):
    def note(self, *_):
        storages = {shard.values.untyped_storage() for shard in self.engine.shards() if shard.kind == "weight"}
        _note(folder, world, sum(storage.nbytes() for storage in storages))

    before(TrainStep, "step", note)


@pytest.mark.slow
def test_fewer_experts_than_ranks_are_still_divided_evenly(shop):
    model = tiny.save_model("mixtral", shop.folder / "moe", num_local_experts=2, intermediate_size=256)
    settings = {"model.path": model, "model.overrides.router_aux_loss_coef": 0.0}
    run = shop.run(settings=settings).train(ranks=4, patch=partial(_note_held, shop.folder))
    whole = 4 * run.events("ready")[0]["total_parameters"]
    assert max(int(lines[0]) for lines in notes(shop.folder)) < 1.02 * whole / 4
    assert_same_curve(run.lines(), shop.run("alone", settings).train().lines())
