"""Distillation, against a plain divergence over whole logits."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM

import unbroken
from tests.support import oracles, tiny
from tests.support.runs import assert_same_bits, assert_same_curve
from unbroken import UserError
from unbroken.data.load.pack import next_tokens, pack
from unbroken.models.fast import head
from unbroken.models.fast.divergence import BLOCK_LOGITS, Divergence
from unbroken.models.scorer import Scorer
from unbroken.models.transforms import Recipe


def whole_divergence(student, teacher, beta, temperature):
    shared = min(student.shape[1], teacher.shape[1])
    own, other = ((each[:, :shared] / temperature).log_softmax(-1) for each in (student, teacher))

    def kl(first, second):
        return kl_div(second, first, reduction="none", log_target=True).sum(-1)

    if beta in (0, 1):
        return kl(own, other) if beta else kl(other, own)
    mixture = (beta * other.exp() + (1 - beta) * own.exp()).log()
    return beta * kl(other, mixture) + (1 - beta) * kl(own, mixture)


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize(
    ("beta", "temperature", "share", "student", "padding"),
    [
        (0, 1, 0, "llama", 0),
        (0, 1, 0.3, "gemma2", 0),
        (1, 2, 0, "cohere", 9),
        (0.3, 0.7, 0.5, "gemma2", -9),
        (0.5, 1, 0, "gpt2", -9),
    ],
)
def test_values_and_gradients_equal_those_over_whole_logits(
    monkeypatch, summed, beta, temperature, share, student, padding
):
    monkeypatch.setattr(head, "_MIN_CHUNK_ROWS", 14)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setitem(BLOCK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    own = tiny.model(student, vocab_size=tiny.VOCABULARY + max(0, -padding)).eval()
    teacher = tiny.model("gemma2", seed=1, hidden_size=48, vocab_size=tiny.VOCABULARY + max(0, padding)).eval()
    rows = [np.random.default_rng(length).integers(6, tiny.VOCABULARY, length) for length in (6, 17, 4)]
    logits = []
    for each in (own, teacher):
        each.set_attn_implementation("eager")  # which alone has soft caps
        logits.append(torch.cat([each(torch.tensor(row[None])).logits[0, :-1] for row in rows]))
    nll = cross_entropy(logits[0], torch.tensor(np.concatenate([row[1:] for row in rows])), reduction="none")
    expected = (1 - share) * whole_divergence(logits[0], logits[1].detach(), beta, temperature) + share * nll
    weights = torch.linspace(-1, 2, len(nll))

    def loss(divergences, logprobs):
        return divergences.sum() if summed else weights @ divergences + weights.flip(0) @ logprobs

    wanted = torch.autograd.grad(loss(expected, -nll), list(own.parameters()))
    for fast in (False, True):
        packed = pack([next_tokens(row, np.ones(len(row), bool)) for row in rows], padded=not fast)
        with torch.no_grad():
            distribution = Scorer(teacher, Recipe(fast))(packed, teaches=True)
        scores = Scorer(own, Recipe(fast))(packed, summed, False, Divergence(distribution, beta, temperature, share))
        torch.testing.assert_close(scores.divergences, expected.sum() if summed else expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(scores.logprobs, -nll.sum() if summed else -nll, rtol=1e-4, atol=1e-5)
        found = torch.autograd.grad(loss(scores.divergences, scores.logprobs), list(own.parameters()))
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width, and with a padded vocabulary."""
    folder = tmp_path_factory.mktemp("teacher")
    return tiny.save_model(
        "qwen3", folder, seed=3, hidden_size=64, intermediate_size=64, vocab_size=tiny.VOCABULARY + 5
    )


def distilling(teacher, **more):
    return {"objective.name": "distill", "objective.teacher": str(teacher)} | more


def test_a_run_follows_a_plain_loop_across_a_kill_and_other_engines_and_ranks(shop, teacher, tokenizer):
    rows = tiny.completion_rows(42)
    settings = {"objective.temperature": 2.0, "objective.sft_share": 0.25, "data.shuffle": False}
    run = shop.run(settings=distilling(teacher, **settings) | {"data.train": shop.data("rows", rows)})
    run.train("fsdp", 2, stop_at=2).train("zero3", 2, stop_at=4).train("ddp", 2, {"engine.context_parallel": 2})
    student, frozen = (AutoModelForCausalLM.from_pretrained(each) for each in (shop.model, teacher))

    def loss_of(batch):
        inputs = oracles.padded(batch)
        labels = inputs.pop("labels")[:, 1:]
        own, other = (each(**inputs).logits[:, :-1][labels != -100] for each in (student, frozen))
        return 0.75 * whole_divergence(own, other.detach(), 0, 2).mean() + 0.25 * cross_entropy(
            own, labels[labels != -100]
        )

    batches = oracles.in_batches([oracles.labelled(tokenizer, row) for row in rows], 7)
    assert_same_curve(run.lines(), oracles.plain_loop(student, batches, loss_of=loss_of))


@pytest.mark.slow
def test_qlora_from_a_teacher_in_nf4_on_plain_text_keeps_its_bits_and_can_be_scored(shop, teacher):
    settings = {"objective.teacher_quantize": "nf4", "objective.beta": 0.5, "train.deterministic": True}
    settings |= {"model.lora": {"r": 4}, "model.quantize": "nf4", "optimizer.lr": "auto", "train.max_steps": 3}
    settings |= {"data.train": shop.data("text", tiny.text_rows(90)), "data.holdout": 0.1}
    whole = shop.run("whole", distilling(teacher, **settings)).train("auto")
    run = shop.run("cut", distilling(teacher, **settings)).train("fsdp", 2, stop_at=2).train("auto")
    assert_same_bits(run, whole)
    scored = unbroken.evaluate(run.folder)
    assert scored["eval_loss"] == pytest.approx(run.curve("eval_loss")[-1], rel=1e-5)
    assert scored["eval_perplexity"] == pytest.approx(np.exp(scored["eval_nll_loss"]))


def test_a_teacher_that_is_missing_has_other_tokens_or_has_changed_is_refused(shop):
    with pytest.raises(UserError, match=r"objective\.teacher: distill needs one"):
        shop.run(settings={"objective.name": "distill"}).train()
    other = tiny.save_model("llama", shop.folder / "other", seed=1)
    run = shop.run(settings=distilling(other)).train(stop_at=1)
    tiny.save_model("llama", other, seed=2)
    with pytest.raises(UserError, match=r"objective\.teacher no longer holds what it did"):
        run.train()
    rules = json.loads((other / "tokenizer.json").read_text())
    tokens = rules["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    (other / "tokenizer.json").write_text(json.dumps(rules))
    with pytest.raises(UserError, match="2 tokens differ between the teacher and the student, such as 'a', 'b'"):
        shop.run("new", distilling(other)).train()
