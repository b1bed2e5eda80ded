"""What an objective of one's own can ask for: columns, a head, and a teacher."""

import json
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from transformers import AutoModelForCausalLM

import unbroken
from tests.objectives.test_distill import whole_divergence
from tests.objectives.test_heads import scores
from tests.support import oracles, tiny
from tests.support.runs import assert_same_curve
from unbroken import UserError
from unbroken.objectives import MAIN, Class, Divergence, Number, Objective, Sum, Terms, next_tokens

WEIGHTED = {"objective.name": "examples.weighted:Weighted", "data.shuffle": False}


class PerTopic(Objective):
    """Each row trains the one of three outputs that its topic names."""

    kind = "texts"
    head = 3
    columns: ClassVar = {"topic": Class(), "advantage": Number()}

    def views(self, example, previous):
        return {MAIN: self.pooled(example)}

    def terms(self, batch, context):
        outputs = context.policy(batch.packs[MAIN]).outputs.gather(1, batch.column("topic")[:, None])[:, 0]
        return Terms([Sum(((outputs - batch.column("advantage")) ** 2).sum(), per="examples")], {})


class WorstTargets(Objective):
    kind = "causal"
    uses_teacher = True

    def views(self, example, previous):
        return {MAIN: [next_tokens(example.tokens, example.targets)]}

    def terms(self, batch, context):
        pack = batch.packs[MAIN]
        divergences = context.policy(pack, divergence=Divergence(context.teacher(pack), beta=1)).divergences
        return Terms([Sum((divergences**2).sum(), per="targets")], {})


def test_the_manuals_example_weighs_each_row(shop, tokenizer):
    root = Path(__file__).parents[2]
    assert (root / "examples/weighted.py").read_text().split('"""')[2].strip() in (
        root / "docs/objectives.md"
    ).read_text()
    rows = [row | {"w": [0.25, "1,5", 0, -1][number % 4]} for number, row in enumerate(tiny.completion_rows(42))]
    run = shop.run(settings=WEIGHTED | {"data.train": shop.data("rows", rows), "data.columns.weight": "w"})
    run.train("fsdp", 2, stop_at=3).train("auto")
    model = AutoModelForCausalLM.from_pretrained(shop.model)

    def loss_of(batch):
        total = count = 0
        for row in batch:
            ids, labels = oracles.labelled(tokenizer, row)
            targets = sum(label != -100 for label in labels)
            total += float(str(row["w"]).replace(",", ".")) * targets * model(**oracles.padded([(ids, labels)])).loss
            count += targets
        return total / count

    assert_same_curve(run.lines(), oracles.plain_loop(model, oracles.in_batches(rows, 7), loss_of=loss_of))
    assert sum(run.curve("tokens")) == sum(len(oracles.labelled(tokenizer, row)[0]) for row in rows)


def test_weighted_texts_are_examples_of_their_own_and_a_weight_that_is_no_number_is_a_bad_row(shop):
    rows = [row | {"weight": 0.5} for row in tiny.text_rows(7)]
    run = shop.run(settings=WEIGHTED | {"data.train": shop.data("rows", rows), "train.max_steps": 1}).train("auto")
    assert run.curve("examples") == [7]
    assert run.curve("loss")[0] == pytest.approx(run.curve("unweighted_loss")[0] / 2)
    rows[4]["weight"] = "heavy"
    with pytest.raises(UserError, match="line 5: weight must be a number, not 'heavy'"):
        shop.run("bad", WEIGHTED | {"data.train": shop.data("bad", rows)}).train("auto")


def test_a_head_of_ones_own_is_saved_and_is_exported_without_its_code(shop):
    rows = [row | {"topic": "cab"[n % 3], "advantage": n / 10} for n, row in enumerate(tiny.text_rows(14))]
    settings = {
        "objective.name": f"{__name__}:PerTopic",
        "data.max_length": "auto",
        "data.train": shop.data("rows", rows),
    }
    run = shop.run(
        settings=settings | {"data.eval": shop.data("held", [row | {"text": f"a {row['text']}"} for row in rows])}
    )
    run.train("zero3", 2, stop_at=3).train("auto")
    _, outputs = scores(unbroken.export(run.folder), [f"a {row['text']}" for row in rows])
    errors = [outputs[number, "abc".index(row["topic"])] - row["advantage"] for number, row in enumerate(rows)]
    assert torch.stack(errors).square().mean().item() == pytest.approx(run.curve("eval_loss")[-1], rel=1e-4)
    assert json.loads((run.folder / "export/config.json").read_text())["architectures"] == [
        "LlamaForSequenceClassification"
    ]


def test_a_divergence_at_each_target_from_a_sharded_teacher(shop, tokenizer):
    teacher = tiny.save_model("qwen3", shop.folder / "teacher", seed=1)
    rows = tiny.completion_rows(7)
    settings = {"objective": {"name": f"{__name__}:WorstTargets", "teacher": str(teacher)}, "train.max_steps": 1}
    run = shop.run(settings=settings | {"data.train": shop.data("rows", rows)}).train("fsdp", 2)
    student, frozen = (AutoModelForCausalLM.from_pretrained(each) for each in (shop.model, teacher))

    def loss_of(batch):
        inputs = oracles.padded(batch)
        is_target = inputs.pop("labels")[:, 1:] != -100
        own, other = (each(**inputs).logits[:, :-1][is_target] for each in (student, frozen))
        return whole_divergence(own, other.detach(), 1, 1).square().mean()

    batch = [oracles.labelled(tokenizer, row) for row in rows]
    assert_same_curve(run.lines(), oracles.plain_loop(student, [batch], loss_of=loss_of))
