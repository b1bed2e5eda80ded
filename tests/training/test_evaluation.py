import math

import pytest
from transformers import AutoModelForCausalLM

from tests.support import oracles, tiny
from tests.support.runs import assert_identical, assert_same_curve


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 1), ("fsdp", 2), ("zero3", 3), ("ddp", 3)])
@pytest.mark.slow
def test_seven_rows_give_the_models_own_loss_on_any_number_of_ranks(shop, tokenizer, engine, ranks):
    rows = tiny.completion_rows(7, seed=1)
    settings = {"data.eval": shop.data("eval", rows), "train.batch_size": 5, "train.micro_batch_tokens": 40}
    run = shop.run(settings=settings).train(engine, ranks)
    model = AutoModelForCausalLM.from_pretrained(run.folder / "export")
    loss = model(**oracles.padded([oracles.labelled(tokenizer, row) for row in rows])).loss.item()
    expected = {"step": 6, "eval_loss": loss, "eval_perplexity": math.exp(loss)}
    assert run.json("eval_results.json") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("engine", ["fsdp", "zero3", "ddp"])
@pytest.mark.slow
def test_evaluation_comes_by_steps_by_epochs_and_at_the_end_and_disturbs_nothing(shop, engine):
    settings = {"model.overrides": {"attention_dropout": 0.2}, "train.max_steps": 8, "train.micro_batch_tokens": 60}
    evaluated = settings | {"data.eval": shop.data("eval", shop.held_out), "eval.every_steps": 3}
    run = shop.run("evaluated", evaluated).train(engine, 2)
    assert [line["step"] for line in run.lines() if "eval_loss" in line] == [3, 4, 6, 7, 8]
    assert_identical(run, shop.run("plain", settings).train(engine, 2))


@pytest.mark.parametrize("across", [False, True])
def test_attention_stops_at_the_ends_of_documents_unless_told_otherwise(shop, tokenizer, across):
    rows = tiny.text_rows(30)
    settings = {"data.train": shop.data("text", rows), "data.shuffle": False, "data.attend_across_documents": across}
    run = shop.run(settings=settings | {"train.batch_size": None, "train.batch_tokens": 128, "train.max_steps": 4})
    stream = [token for row in rows for token in tokenizer(row["text"] + "</s>")["input_ids"]]
    batches = [[] for _ in range(4)]
    for position, token in enumerate(stream[:512]):
        if position % 64 == 0 or (token == tokenizer.bos_token_id and not across):
            batches[position // 128].append([])
        batches[position // 128][-1].append(token)
    model = AutoModelForCausalLM.from_pretrained(shop.model)
    expected = oracles.plain_loop(model, [[(ids, ids) for ids in batch] for batch in batches])
    assert_same_curve(run.train(ranks=2).lines(), expected)
