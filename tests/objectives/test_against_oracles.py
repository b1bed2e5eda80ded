"""Each objective against TRL, or against transformers' own loss."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from tests.support import oracles, tiny
from tests.support.prepared import chat
from tests.support.runs import assert_same_curve
from unbroken.data.load.dataset import Dataset as Prepared
from unbroken.objectives import MAIN
from unbroken.runs.inputs import build_objective, gather_inputs

SIDES = [f"{metric}/{side}" for metric in ("rewards", "logps", "logits") for side in ("chosen", "rejected")]
# Short enough to cut some completions, and long enough for every prompt.
IN_ORDER = {"data.shuffle": False, "train.micro_batch_tokens": 120, "data.max_length": 40}


def trl_run(shop, trainer, config, rows, tokenizer, reference=None, **options):
    policy, frozen = (AutoModelForCausalLM.from_pretrained(path) for path in (shop.model, reference or shop.model))
    arguments = config(**oracles.trl_arguments(shop.folder / "trl", 7, 6) | {"max_length": 40} | options)
    return oracles.trl_lines(
        trainer(policy, frozen, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *(({"loss": name}, {"loss_type": [name]}) for name in ("sigmoid", "sigmoid_norm", "hinge", "ipo", "apo_zero")),
        ({"loss": "robust", "label_smoothing": 0.2}, {"loss_type": ["robust"], "label_smoothing": 0.2}),
        ({"sft_weight": 0.5, "beta": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5], "beta": 0.3}),
    ],
    ids=str,
)
def test_dpo_equals_trl(shop, tokenizer, ours, theirs):
    rows = tiny.pair_rows(42)
    run = shop.run(settings=IN_ORDER | {"objective": {"name": "dpo"} | ours, "data.train": shop.data("pairs", rows)})
    expected = trl_run(shop, DPOTrainer, DPOConfig, rows, tokenizer, **theirs)
    assert_same_curve(run.train().lines(), expected, [*SIDES, "rewards/margins", "rewards/accuracies"])


def pairs_run(shop, objective):
    rows = tiny.pair_rows(42)
    settings = IN_ORDER | {"objective": objective, "data.train": shop.data("pairs", rows), "data.max_length": 64}
    return rows, shop.run(settings=settings).train("zero3", 2, stop_at=3).train()


def experimental_run(shop, trainer, config, rows, tokenizer, **options):
    arguments = config(**oracles.trl_arguments(shop.folder / "trl", 7, 6) | options, remove_unused_columns=False)
    model = AutoModelForCausalLM.from_pretrained(shop.model)
    dataset = Dataset.from_list(rows)
    return oracles.trl_lines(trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer))


def test_simpo_equals_trl(shop, tokenizer):
    rows, run = pairs_run(shop, {"name": "simpo", "beta": 2.5, "gamma": 0.8})
    options = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.5, "simpo_gamma": 0.8}
    expected = experimental_run(shop, CPOTrainer, CPOConfig, rows, tokenizer, **options)
    assert_same_curve(run.lines(), expected, [*SIDES[:4], "rewards/margins", "rewards/accuracies"])


@pytest.mark.parametrize("name", ["orpo", "simpo"])
@pytest.mark.slow
def test_it_equals_its_papers_formula(shop, tokenizer, name):
    rows, run = pairs_run(shop, {"name": name, "beta": 0.7})
    model = AutoModelForCausalLM.from_pretrained(shop.model)

    def loss_of(batch):
        labelled = [
            [oracles.labelled(tokenizer, r | {"completion": r[s]}) for r in batch] for s in ("chosen", "rejected")
        ]
        chosen, rejected = (torch.stack([-model(**oracles.padded([e])).loss for e in side]) for side in labelled)
        if name == "simpo":
            return -torch.sigmoid(0.7 * chosen - 0.7 * rejected - 0.5).log().mean()
        odds = [likelihood / (1 - likelihood) for likelihood in (chosen.exp(), rejected.exp())]
        return model(**oracles.padded(labelled[0])).loss - 0.7 * torch.sigmoid((odds[0] / odds[1]).log()).log().mean()

    assert_same_curve(run.lines(), oracles.plain_loop(model, oracles.in_batches(rows, 7), loss_of=loss_of))


def test_orpos_odds_equal_trls_whose_other_term_also_scores_the_prompt(shop, tokenizer):
    rows, run = pairs_run(shop, {"name": "orpo"})
    expected = experimental_run(shop, ORPOTrainer, ORPOConfig, rows, tokenizer)
    for ours, theirs in zip(run.lines()[:2], expected, strict=False):  # the first step's rate is 0
        for metric in (*SIDES[:4], "log_odds_ratio", "log_odds_chosen"):
            assert ours[metric] == pytest.approx(theirs[metric], rel=1e-4), metric


@pytest.mark.slow
def test_dpo_on_conversations_against_a_named_reference_equals_trl(shop):
    tokenizer = tiny.tokenizer(tiny.ENDS_AT_ITS_STOP)
    other = tiny.save_model("qwen3", shop.folder / "other", seed=5)
    rows = [{side: chat(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in tiny.pair_rows(42)]
    settings = {"objective": {"name": "dpo", "reference": str(other)}, "data.train": shop.data("pairs", rows)}
    run = shop.run(
        settings=IN_ORDER | settings | {"data.max_length": 128, "model.chat_template": tiny.ENDS_AT_ITS_STOP}
    )
    run.train("zero3", 2)
    assert_same_curve(run.lines(), trl_run(shop, DPOTrainer, DPOConfig, rows, tokenizer, other, max_length=128), SIDES)


def test_label_smoothing_mixes_in_the_flipped_pair(shop):
    rows, other = tiny.pair_rows(7), tiny.save_model("llama", shop.folder / "other", seed=5)
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]

    def loss(name, rows, smoothing):
        objective = {"name": "dpo", "reference": str(other), "label_smoothing": smoothing}
        settings = {"objective": objective, "data.train": shop.data(name, rows), "train.max_steps": 1}
        return shop.run(name, settings).train().curve("loss")[0]

    assert loss("smooth", rows, 0.2) == pytest.approx(0.8 * loss("a", rows, 0) + 0.2 * loss("b", flipped, 0), rel=1e-5)


@pytest.mark.parametrize("loss", ["kto", "apo_zero_unpaired"])
def test_kto_equals_trl(shop, tokenizer, loss, monkeypatch):
    monkeypatch.setattr(Dataset, "shuffle", lambda self, seed: self)  # so that both pair the same rows
    rows, weights = tiny.vote_rows(42), {"desirable_weight": 0.7, "undesirable_weight": 1.3}
    # Against a slightly worse reference, the KL estimate is clamped on some steps and not on others.
    other = tiny.save_model("llama", shop.folder / "other", seed=5, initializer_range=0.125)
    run = shop.run(
        settings=IN_ORDER
        | {
            "objective": {"name": "kto", "loss": loss, "reference": str(other)} | weights,
            "data.train": shop.data("votes", rows),
        }
    )
    expected = trl_run(shop, KTOTrainer, KTOConfig, rows, tokenizer, other, loss_type=loss, **weights)
    assert_same_curve(run.train("fsdp", 2).lines(), expected, [*SIDES, "rewards/margins", "kl"])
    assert {kl > 0 for kl in run.curve("kl")} == {False, loss == "kto"}


@pytest.mark.parametrize("kind", tiny.MASKED)
def test_mlm_equals_transformers_on_the_same_masks(shop, kind):
    folder = tiny.save_model(kind, shop.folder / kind)
    settings = {"model.path": folder, "objective.name": "mlm", "data.train": shop.data("text", tiny.text_rows(70))}
    run = shop.run(settings=IN_ORDER | settings).train("zero3", 2)
    config = run.config()
    inputs = gather_inputs(config, weights=False)
    objective, dataset = (
        build_objective(config, inputs.sources.starting_model(config)),
        Prepared(*inputs.data["data.train"]),
    )
    examples = [replace(dataset.read(place % len(dataset)), epoch=place // len(dataset)) for place in range(42)]
    windows = oracles.in_batches([objective.views(example, None)[MAIN] for example in examples], 7)
    batches = [[(document.tokens, document.labels) for window in batch for document in window] for batch in windows]
    model = AutoModelForMaskedLM.from_pretrained(folder)
    first = oracles.padded(batches[0])
    correct = (model(**first).logits.argmax(-1) == first["labels"])[first["labels"] != -100]
    assert run.curve("masked_accuracy")[0] == pytest.approx(correct.float().mean().item())
    assert_same_curve(run.lines(), oracles.plain_loop(model, batches))


def test_the_documented_objective_of_ones_own_runs(shop, tokenizer):
    rows = tiny.pair_rows(7)
    settings = {"objective": {"name": "examples.simpo:SimPO", "margin": 0.5}, "data.train": shop.data("pairs", rows)}
    run = shop.run(settings=settings).train("zero3", 2)
    model = AutoModelForCausalLM.from_pretrained(shop.model)

    def mean_logprob(row, side):
        return -model(**oracles.padded([oracles.labelled(tokenizer, row | {"completion": row[side]})])).loss.item()

    losses = [math.log1p(math.exp(0.5 - 2 * (mean_logprob(r, "chosen") - mean_logprob(r, "rejected")))) for r in rows]
    assert run.curve("loss")[0] == pytest.approx(np.mean(losses), rel=1e-5)
    assert run.curve("rewards/accuracies")[-1] == 1
