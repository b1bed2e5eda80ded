"""Whole runs with `train.compile: true`."""

import json
import os
import tempfile
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.compiler._cache import CacheArtifactManager
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support import tiny
from tests.support.faults import before
from tests.support.ranks import KILLED
from tests.support.runs import assert_identical, assert_same_curve
from tests.training.test_speed import job
from unbroken import torch_internals
from unbroken.distributed import World
from unbroken.engines.zero import ZeroEngine
from unbroken.models.fast import compiled, compiler
from unbroken.storage import Location
from unbroken.training.attempt import Attempt
from unbroken.training.compile_cache import CompileCache
from unbroken.training.placement import Placement
from unbroken.training.step import TrainStep

pytestmark = pytest.mark.slow

COMPILED = {"train.compile": True}
ALL_KERNELS = {"attention": [], "fused_head": True, "compiled_blocks": True, "recurrent": False, "fused_nf4": False}
ALL_KERNELS |= {"recurrent_packages": [], "looped_experts": False}


def _count_graphs(file, world):
    """From the end of the start-up check to the export. A block's graph is the only kind that calls attention."""
    graphs = []

    def note(graph, *_, **__):
        graphs.append("unbroken.attention" in graph.code)

    def write(*_):
        file.write_text(json.dumps({"blocks": sum(graphs), "breaks": list(counters["graph_break"])}))

    before(Placement, "policy", lambda *_: graphs.clear())
    before(torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, *rest, **__: note(graph))
    if world.is_rank_zero:
        before(Attempt, "_finish", write)


@pytest.mark.parametrize(
    ("objective", "engine", "ranks", "changes", "graphs"),
    [
        ("causal", "zero3", 2, {"train.activation_checkpointing": True}, 2),
        ("causal", "ddp", 2, {}, 2),
        ("mlm", "fsdp", 1, {}, 2),
        ("kto", "fsdp", 2, {"model.lora.r": 3, "train.activation_checkpointing": True}, 3),
        ("causal", "zero3", 2, {"model.lora.r": 3, "model.quantize": "nf4"}, 2),
    ],
    ids=str,
)
@pytest.mark.timeout(600)
@pytest.mark.sample(1)
def test_it_gives_the_eager_curve_with_no_break_and_at_most_two_recompilations(
    shop, objective, engine, ranks, changes, graphs
):
    settings = job(shop, objective) | changes | {"train.micro_batch_tokens": 100, "data.holdout": 0.1}
    run = shop.run(settings=settings | COMPILED)
    run.train(engine, ranks, patch=partial(_count_graphs, shop.folder / "graphs"))
    assert run.events("ready")[0]["kernels"] == ALL_KERNELS | {"fused_nf4": "model.quantize" in changes}
    assert json.loads((shop.folder / "graphs").read_text()) == {"blocks": graphs, "breaks": []}
    assert_same_curve(run.lines(), shop.run("eager", settings).train().lines(), ["eval_loss"])


@pytest.mark.parametrize(
    ("kind", "engine", "changes"),
    [
        ("llama", "zero3", {}),
        ("llama", "fsdp", {"train.tile_tokens": 16, "train.offload_activations": True}),
        ("mixtral", "fsdp", {"engine.expert_parallel": 2}),
    ],
    ids=str,
)
@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_context_and_expert_parallelism_compile_with_no_break(shop, kind, engine, changes):
    settings = {"model.path": tiny.save_model(kind, shop.folder / "base"), "train.micro_batch_tokens": 50}
    layout = changes | {"engine.context_parallel": 2, "train.activation_checkpointing": True}
    run = shop.run(settings=settings | layout | COMPILED)
    run.train(engine, 2, patch=partial(_count_graphs, shop.folder / "graphs"))
    assert run.events("ready")[0]["kernels"] == ALL_KERNELS
    graphs = json.loads((shop.folder / "graphs").read_text())
    assert (graphs["blocks"] <= 2, graphs["breaks"]) == (True, [])
    assert_same_curve(run.lines(), shop.run("eager", settings).train().lines())


def _on_a_new_node(folder, world):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    before(Attempt, "_finish", lambda *_: (folder / "cache").with_suffix(".json").write_text(json.dumps(counters)))


@pytest.mark.timeout(600)
def test_a_restart_on_a_new_node_finds_the_graphs_and_resumes_bit_for_bit(shop):
    run = shop.run(settings=COMPILED).train(stop_at=3).train(patch=partial(_on_a_new_node, shop.folder))
    lookups = json.loads((shop.folder / "cache.json").read_text())["inductor"]
    assert lookups["fxgraph_cache_hit"] > 0 == lookups.get("fxgraph_cache_miss", 0)
    assert_identical(run, shop.run("clean", COMPILED).train())


def test_saving_the_evaluations_graphs_keeps_those_of_the_steps(tmp_path, monkeypatch):
    from torch._inductor.codecache import InductorCacheArtifact

    loaded = set()
    monkeypatch.setattr(InductorCacheArtifact, "populate_cache", lambda artifact: loaded.add(artifact.key))
    cache = CompileCache(Location.of(tmp_path), World.alone())
    with CacheArtifactManager.with_fresh_cache():
        for key in ("step", "evaluation"):
            CacheArtifactManager.record_artifact("inductor", key, b"graph")
            cache.save()
    CompileCache(Location.of(tmp_path), World.alone()).load()
    assert loaded == {"step", "evaluation"}


@pytest.mark.parametrize("key", ["UNBROKEN_SECRET", "XDG_CACHE_HOME"])
def test_a_cache_that_another_user_wrote_is_not_unpickled(tmp_path, monkeypatch, key):
    loaded = []
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", loaded.append)
    monkeypatch.setenv(key, str(tmp_path / "theirs"))
    run = Location.of(tmp_path / "run")
    with CacheArtifactManager.with_fresh_cache():
        CacheArtifactManager.record_artifact("inductor", "step", b"graph")
        CompileCache(run, World.alone()).save()
    CompileCache(run, World.alone()).load()
    assert len(loaded) == 1
    monkeypatch.setenv(key, str(tmp_path / "ours"))
    CompileCache(run, World.alone()).load()
    assert len(loaded) == 1
    assert all(file.stat().st_mode & 0o077 == 0 for file in tmp_path.rglob("*.key"))


def test_a_damaged_cache_costs_only_a_compilation(shop, capfd):
    run = shop.run(settings=COMPILED).train(stop_at=3)
    (file,) = (run.folder / "compile_cache").iterdir()
    damaged = file.read_bytes()[:-100]
    file.write_bytes(damaged)
    assert run.train().events("ready")[-1]["kernels"] == ALL_KERNELS
    assert file.read_bytes() != damaged


def _miscompile_blocks_on_the_last_rank(world):
    def compile_function(function, dynamic):
        def run(*arguments, **options):
            result = function(*arguments, **options)
            return 1.1 * result.roll(1, 1) if torch.is_tensor(result) and world.rank == 1 else result

        return run

    compiled.compile_function = compile_function


def test_if_one_rank_fails_a_check_all_go_without_that_kernel(shop):
    run = shop.run(settings=COMPILED).train(ranks=2, patch=_miscompile_blocks_on_the_last_rank)
    (ready,) = run.events("ready")
    assert ready["kernels"] == ALL_KERNELS | {"compiled_blocks": False}
    (fallback,) = run.events("fallback")
    assert "compiled blocks, which failed the start-up check on rank 1: its values differ" in fallback["message"]
    assert_same_curve(run.lines(), shop.run("eager").train().lines())


def _fail_to_compile_later_on_the_last_rank(world):
    def fail(*_, **__):
        raise torch_internals.compile_error()("no space left")

    def spoil(train_step, batches, step, *_):
        if step == 2 and world.rank == 1:
            train_step.engine.scorer.model.block_compiler.compiled._compiled = fail

    compiled.compile_function = lambda function, dynamic: function
    before(TrainStep, "step", spoil)


def test_a_rank_that_later_fails_to_compile_runs_eagerly_and_records_it(shop):
    run = shop.run(settings=COMPILED).train(ranks=2, patch=_fail_to_compile_later_on_the_last_rank)
    assert [event["message"] for event in run.events("fallback")] == [
        "Part of the model runs eagerly on rank 1: no space left"
    ]


def _forbid_gathered_blocks_after_forward(world):
    gathered = []

    def note(compiling, forward, *_, **__):
        weights = [weight for weight in forward.__self__.parameters() if hasattr(weight, "ds_id")]
        gathered.extend(StorageWeakRef(weight.untyped_storage()) for weight in weights)

    def check(*_):
        # Only the first forward counts. Once DeepSpeed has its trace, it keeps the last block for backward.
        assert [storage.expired() for storage in gathered[:18]] == [True] * 18

    before(compiler.BlockCompiler, "_call", note)
    before(ZeroEngine, "backward", check)


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_a_compiled_block_keeps_no_weight_that_zero3_has_gathered(shop):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    (shop.folder / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    run = shop.run(settings=COMPILED | {"train.max_steps": 1})
    run.train("zero3", 2, {"engine.config": shop.folder / "ds.json"}, patch=_forbid_gathered_blocks_after_forward)
    assert run.curve("step") == [1]


def _killed_in_step_4(world):
    before(TrainStep, "step", lambda self, batches, step, *_: step == 4 and os._exit(KILLED))


@pytest.mark.parametrize(
    ("objective", "file", "engine"),
    [
        ("causal", "c4_text.jsonl", "auto"),
        ("causal", "sharegpt_toolcall.json", "zero3"),
        ("mlm", "wikitext2_valid.txt", "fsdp"),
        ("dpo", "openai_dpo.jsonl", "fsdp"),
        ("kto", "kto_messages_label.json", "zero3"),
    ],
)
@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_each_job_on_real_data_keeps_the_eager_curve_and_resumes_bit_for_bit_after_a_kill(
    shop, objective, file, engine
):
    settings = job(shop, objective) | {"data.train": tiny.public_data(file), "data.max_length": 128}
    settings |= {"checkpoint.every_steps": 2, "train.micro_batch_tokens": 300}
    if objective in ("dpo", "kto"):
        settings["objective.max_prompt_length"] = 64
    clean = shop.run("clean", settings | COMPILED).train(
        engine, 2, patch=partial(_count_graphs, shop.folder / "graphs")
    )
    graphs = json.loads((shop.folder / "graphs").read_text())
    assert (graphs["breaks"], 1 <= graphs["blocks"] <= 3) == ([], True)
    assert_same_curve(clean.lines(), shop.run("eager", settings).train().lines())
    killed = shop.run("killed", settings | COMPILED)
    with pytest.raises(ChildProcessError):
        killed.train(engine, 2, patch=_killed_in_step_4)
    assert_identical(killed.train(engine, 2), clean)
