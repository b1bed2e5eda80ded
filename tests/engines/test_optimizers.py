"""Muon, groups and torch's own optimizers, each against a plain loop in one process."""

import math
import re
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import families, oracles, tiny
from tests.support.faults import before, spoil
from tests.support.runs import Workshop, assert_identical, assert_same_curve
from unbroken import UserError
from unbroken.checkpoint.read import verify
from unbroken.config.schema import OptimizerConfig
from unbroken.optim import matrices, muon, update_rule
from unbroken.optim.groups import block_matrices
from unbroken.optim.rule import ParameterGroup

IN_ORDER = {"data.shuffle": False, "train.batch_size": 3}
MUON = IN_ORDER | {"optimizer.name": "muon"}


class PlainMuon(torch.optim.Optimizer):
    """Moonlight's equations, in fp64 and through the singular values. The groups without `muon` get torch's AdamW."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})
        self.adamw = torch.optim.AdamW([group for group in self.param_groups if not group["muon"]])

    @torch.no_grad()
    def step(self):
        self.adamw.step()
        for group in self.param_groups:
            for p in group["params"] if group["muon"] else ():
                total = self.state[p]["total"] = 0.95 * self.state[p].get("total", 0) + p.grad.double()
                u, s, v = torch.linalg.svd(p.grad + 0.95 * total, full_matrices=False)
                s = s / s.norm(dim=-1, keepdim=True).clamp(min=1e-30)
                for _ in range(5):
                    s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
                direction = 0.2 * math.sqrt(max(p.shape[-2:])) * (u * s[..., None, :]) @ v
                p -= group["lr"] * (direction + group["weight_decay"] * p)


def plain_run(shop, tokenizer, make, settings=lambda name, p: {}):
    """Train for the workshop's six steps, with a group for each parameter."""
    model = AutoModelForCausalLM.from_pretrained(shop.model)
    groups = [
        {"params": [p], "weight_decay": 0.1 * (p.ndim > 1), "muon": p.ndim > 1 and ".layers." in name}
        | settings(name, p)
        for name, p in model.named_parameters()
    ]
    rows = [oracles.labelled(tokenizer, row) for row in shop.rows[:18]]
    return oracles.plain_loop(model, oracles.in_batches(rows, 3), make(groups, lr=3e-3)), model


def assert_same_run(run, expected):
    lines, model = expected
    assert_same_curve(run.lines(), lines)
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "export")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def plain_muon(module_shop, tokenizer):
    return plain_run(module_shop, tokenizer, PlainMuon)


def _in_small_rounds(world):
    matrices.ELEMENTS_IN_A_ROUND = 1500


@pytest.mark.parametrize(
    "layouts",
    [
        [("fsdp", 1), ("zero3", 3), ("fsdp", 2)],
        [("zero3", 1), ("fsdp", 3), ("zero3", 2)],
        [("zero1", 3), ("hsdp", 4), ("zero2_offload", 2)],
        [("ddp", 3), ("zero3_offload", 2), ("zero2", 2)],
    ],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.sample(2)
def test_muon_equals_a_plain_one_across_engines_and_ranks(shop, plain_muon, layouts):
    run = shop.run(settings=MUON)
    for layout, stop in zip(layouts, (2, 4, None), strict=True):
        run.train(*layout, stop_at=stop, patch=_in_small_rounds)
    assert_same_run(run, plain_muon)


@pytest.mark.slow
def test_muon_takes_each_expert_by_itself(tmp_path, tokenizer):
    shop = Workshop(tmp_path, tiny.save_model("mixtral", tmp_path / "model", num_local_experts=5))
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 3, "sub_group_size": 3000}}')
    run = shop.run(settings=MUON).train("fsdp", 3, stop_at=2).train("fsdp", 2, stop_at=4)
    run.train("zero3", 2, {"engine.config": str(tmp_path / "zero.json")})
    assert_same_run(run, plain_run(shop, tokenizer, PlainMuon))


@pytest.mark.slow
def test_muon_resumes_bit_for_bit_and_keeps_one_state_for_a_matrix(shop):
    whole = shop.run("whole", MUON).train("fsdp", 2)
    run = shop.run(settings=MUON).train("fsdp", 2, stop_at=3).train("fsdp", 2)
    assert_identical(run, whole)
    kinds = run.dir.latest().kinds()
    assert kinds["model.layers.0.mlp.up_proj.weight"] == ["weight", "momentum"]
    assert kinds["model.embed_tokens.weight"] == kinds["model.norm.weight"] == ["weight", "exp_avg", "exp_avg_sq"]
    assert not any(damaged for _, _, damaged in verify(run.dir.root))
    with pytest.raises(UserError, match=r"optimizer\.name was 'muon' and is now 'adamw'"):
        run.train(changes={"optimizer.name": "adamw"})


@pytest.mark.parametrize(("name", "engine"), [("muon", "fsdp"), ("muon", "zero3"), ("torch.optim:NAdam", "fsdp")])
@pytest.mark.sample(3)
@pytest.mark.slow
def test_a_step_without_a_finite_gradient_changes_nothing(shop, name, engine):
    run = shop.run(settings={"optimizer.name": name}).train(engine, 2, stop_at=2)
    earlier = run.state()
    run.train(engine, 2, stop_at=3, patch=partial(spoil, {1}, torch.nan))
    assert run.dir.latest().manifest.step == 3
    torch.testing.assert_close(run.state(), earlier, rtol=0, atol=0)


def _count_matrices(folder, world):
    def note(stack):
        with (folder / f"rank-{world.rank}").open("a") as file:
            file.write("." * len(stack))

    before(muon, "orthogonalise", note)


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 3), ("hsdp", 4), ("ddp", 2)])
@pytest.mark.slow
def test_each_matrix_is_orthogonalised_once_and_every_rank_helps(shop, engine, ranks):
    shop.run(settings=MUON | {"train.max_steps": 1}).train(engine, ranks, patch=partial(_count_matrices, shop.folder))
    counts = [len((shop.folder / f"rank-{rank}").read_text()) for rank in range(ranks)]
    assert sum(counts) == 14
    assert max(counts) - min(counts) <= 2


def test_experts_that_a_rank_holds_whole_stay_there_and_the_rest_even_out_the_work():
    ranges = [{"experts": (0, 48), "dense": (0, 8)}, {"experts": (48, 64), "dense": (8, 16)}]
    shares = matrices.assign({"experts": (4, 4, 4), "dense": (4, 4)}, ranges)
    assert [[(m.name, m.start) for m in share] for share in shares] == [
        [("experts", 0), ("experts", 16), ("experts", 32)],
        [("dense", 0), ("experts", 48)],
    ]


@pytest.mark.parametrize("shape", [(48, 20), (20, 48)])
def test_in_bf16_the_step_is_that_of_torchs_muon(shape):
    torch.manual_seed(0)
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.randn(shape)
    ours = muon.orthogonalise(weight.grad[None].bfloat16())[0]
    torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()
    assert (ours + weight).norm() < 0.05 * weight.norm()
    assert weight.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.2)


def test_only_the_blocks_linear_maps_are_matrices():
    def kinds(family):
        model = families.model(family)
        shapes = {name: tuple(p.shape) for name, p in model.named_parameters() if p.ndim > 1}
        left = shapes.keys() - block_matrices(model, shapes)
        return {re.sub(r"^.*layers\.\d+\.", "", name) for name in left}

    ends = {"model.embed_tokens.weight", "lm_head.weight"}
    assert kinds("gpt_oss") == ends | {"mlp.experts.down_proj_bias", "mlp.experts.gate_up_proj_bias"}
    assert kinds("qwen3_next") == ends | {"linear_attn.conv1d.weight", "mlp.shared_expert_gate.weight"}


@pytest.mark.slow
def test_groups_set_rates_and_decay_and_the_first_match_wins(shop, tokenizer):
    groups = [
        {"match": r"layers\.0\.mlp", "lr_scale": 3, "weight_decay": 0},
        {"match": r"layers\.0\.", "lr_scale": 0.5, "weight_decay": 0.7},
        {"match": "lm_head", "lr_scale": 0.1},  # which is tied to the embeddings
    ]

    def settings(name, parameter):
        if "layers.0.mlp" in name:
            return {"lr": 9e-3, "weight_decay": 0}
        if "layers.0." in name:
            return {"lr": 1.5e-3, "weight_decay": 0.7}
        return {"lr": 3e-4} if "embed" in name else {}

    for name, make in {"adamw": torch.optim.AdamW, "muon": PlainMuon}.items():
        run = shop.run(name, IN_ORDER | {"optimizer.name": name, "optimizer.groups": groups})
        run.train("zero3", 2, stop_at=3).train("fsdp", 2)
        assert_same_run(run, plain_run(shop, tokenizer, make, settings))


@pytest.mark.slow
def test_a_class_equals_itself_across_engines_and_ranks(shop, tokenizer):
    options = {"decoupled_weight_decay": True}
    run = shop.run(settings=IN_ORDER | {"optimizer.name": "torch.optim:NAdam", "optimizer.options": options})
    run.train("zero3", 3, stop_at=2).train("fsdp", 2, stop_at=4).train("zero2", 2)
    assert_same_run(run, plain_run(shop, tokenizer, lambda groups, lr: torch.optim.NAdam(groups, lr, **options)))


@pytest.mark.parametrize(
    ("name", "options", "kinds"),
    [
        ("SGD", {}, ()),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}, ("momentum_buffer",)),
        ("Adam", {"amsgrad": True}, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")),
        ("AdamW", {"fused": True}, ("exp_avg", "exp_avg_sq")),
        ("RAdam", {}, ("exp_avg", "exp_avg_sq")),
        ("Adamax", {}, ("exp_avg", "exp_inf")),
        ("Adagrad", {"initial_accumulator_value": 0.3, "lr_decay": 0.1}, ("sum",)),
        ("Adadelta", {}, ("square_avg", "acc_delta")),
        ("RMSprop", {"centered": True}, ("square_avg", "grad_avg")),
        ("Rprop", {}, ("prev", "step_size")),
        ("ASGD", {}, ("eta", "mu", "ax")),
    ],
)
def test_torchs_elementwise_optimizers_go_on_from_their_kinds_of_state_alone(name, options, kinds):
    config = OptimizerConfig(name=f"torch.optim:{name}", options=options, lr=0.1)
    assert update_rule(config).state_kinds == kinds
    torch.manual_seed(0)
    theirs = torch.randn(9)
    ours = theirs.clone()
    optimizer = getattr(torch.optim, name)([{"params": theirs, "weight_decay": 0.0}], lr=0.1, **options)
    state = {kind: [torch.zeros(9)] for kind in kinds}
    for step in range(3):
        theirs.grad = torch.randn(9)
        group = ParameterGroup([ours], [theirs.grad.clone()], state, [torch.tensor(float(step))], 0.1, 0.0)
        update_rule(config).update(group)
        optimizer.step()
    torch.testing.assert_close(ours, theirs)


class Lars(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad *= p.norm() / p.grad.norm()
        super().step()


class FloorsItsStep(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad /= (p.grad.square().mean().sqrt() / 0.02).clamp(max=1)
        super().step()


class CountsByItself(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for p in self.param_groups[0]["params"]:
            p -= self.param_groups[0]["lr"] * p.grad / self.steps


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "torch.optim:Adafactor"}, "its row_var is not one fp32 value for each element"),
        ({"name": f"{__name__}:Lars"}, "cannot be divided among ranks and resumed: .* not elementwise"),
        ({"name": f"{__name__}:FloorsItsStep"}, "not elementwise"),
        ({"name": f"{__name__}:CountsByItself"}, "keeps something outside its state"),
        ({"name": "torch.optim:LBFGS"}, "torch.optim:LBFGS failed in a trial"),
        ({"name": "torch.optim:Rprop", "weight_decay": 0.1}, "weight_decay: torch.optim:Rprop has none"),
        ({"name": "torch.optim:SGD", "eps": 1e-3}, "failed in a trial: .*'eps'"),
        ({"name": "torch.optim:SGD", "momentum": 0.9}, "set optimizer.options.momentum"),
        ({"name": "torch.optim:SGD", "options": {"lr": 1}}, "set optimizer.lr instead"),
        ({"name": "torch.optim:Lion"}, "cannot import torch.optim:Lion"),
        ({"name": "torch.nn:Linear"}, "not a subclass of torch.optim.Optimizer"),
        ({"name": "muon", "options": {"nesterov": False}}, "options: they are for a class"),
    ],
)
def test_an_optimizer_that_cannot_keep_the_promise_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        update_rule(OptimizerConfig(**settings))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "atention"}], "atention matches none of the parameters that train, such as model.embed_tokens"),
        ([{"match": "layers"}, {"match": "mlp"}], "mlp matches only parameters that an earlier group takes"),
        ([{"match": "("}], r"optimizer\.groups\.match: got '\('"),
        ([{"match": "mlp", "lr": 1}], r"optimizer\.groups\.lr: unknown key"),
    ],
)
def test_a_wrong_group_is_refused_before_anything_trains(shop, groups, message):
    with pytest.raises(UserError, match=message):
        shop.run(settings={"optimizer.groups": groups}).train()
    assert not (shop.folder / "run/checkpoints").exists()
