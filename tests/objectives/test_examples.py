"""What each objective makes of a row."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import tiny
from tests.support.prepared import chat, prepared_rows
from unbroken import UserError, load_config
from unbroken.config.objectives import KtoConfig, MlmConfig
from unbroken.data.load.batches import Batches
from unbroken.data.load.corpus import Corpus
from unbroken.data.load.order import Order
from unbroken.data.load.pack import IGNORE
from unbroken.objectives import MAIN, Job, objective_class
from unbroken.objectives.kto import Kto
from unbroken.objectives.mlm import Mlm


@pytest.fixture(scope="module")
def wrapping():
    return tiny.tokenizer(wrap="<s> $A </s>")


@pytest.fixture(scope="module")
def windows(tmp_path_factory, wrapping):
    rows = [{"text": f"<s>{row['text']} <|im_end|><pad>"} for row in tiny.text_rows(1500)]
    return prepared_rows(tmp_path_factory.mktemp("text"), rows, wrapping, "masked", 128)


def masked(windows, tokenizer, epoch=0, seed=0, **options):
    """The original tokens, the model's inputs and the labels, of all windows end to end."""
    objective = Mlm(Job(MlmConfig(name="mlm", **options), tokenizer, seed, 128, False))
    examples = [replace(windows.read(index), epoch=epoch) for index in range(len(windows))]
    views = [view for example in examples for view in objective.views(example, None)[MAIN]]
    columns = ([e.tokens for e in examples], [v.tokens for v in views], [v.labels for v in views])
    return [np.concatenate(column) for column in columns]


def test_each_document_of_a_window_is_a_sequence_between_the_tokenizers_own_special_tokens(windows, wrapping):
    apart, together = (Mlm(Job(MlmConfig(name="mlm"), wrapping, 0, 128, across)) for across in (False, True))
    for example in map(windows.read, range(len(windows))):
        documents = apart.views(example, None)[MAIN]
        for document in documents:
            assert [(place, token) for place, token in enumerate(document.tokens) if token in (1, 2)] == [
                (0, 1),
                (len(document.tokens) - 1, 2),
            ]
        (whole,) = together.views(example, None)[MAIN]
        assert whole.labels.tolist() == [label for document in documents for label in document.labels]
    assert max(len(windows.read(index).tokens) for index in range(len(windows))) == 128
    assert len(apart.views(windows.read(0), None)[MAIN]) > 2


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, (0.15, 0.8, 0.1)),
        ({"mask_probability": 0.3, "mask_token_share": 0.5, "random_token_share": 0.5}, (0.3, 0.5, 0.5)),
    ],
)
def test_masks_have_the_configured_shares_and_never_touch_special_tokens(windows, wrapping, options, shares):
    original, inputs, labels = masked(windows, wrapping, **options)
    special, chosen = original < 6, labels != IGNORE
    assert not (chosen & special).any()
    assert (inputs[~chosen] == original[~chosen]).all()
    assert (labels[chosen] == original[chosen]).all()
    hidden = inputs[chosen] == wrapping.mask_token_id
    swapped = ~hidden & (inputs[chosen] != original[chosen])
    assert (chosen[~special].mean(), hidden.mean(), swapped.mean()) == pytest.approx(shares, abs=0.015)
    assert inputs[chosen][swapped].min() >= 6


def test_masks_follow_seed_and_epoch(windows, wrapping):
    draws = [masked(windows, wrapping, *key)[2].tobytes() for key in ((0, 0), (1, 0), (0, 1), (None, 0), (0, 0))]
    assert len(set(draws)) == 4
    assert draws[0] == draws[-1]


def test_whole_words_are_masked_together(tmp_path, wrapping):
    text = " ".join(row["text"] for row in tiny.text_rows(200))
    dataset = prepared_rows(tmp_path, [{"text": text}], wrapping, "masked", 10**5)
    chosen = masked(dataset, wrapping, whole_word=True)[2][1:-1] != IGNORE
    words = np.cumsum([token.startswith("Ġ") for token in wrapping.tokenize(text)])
    shares = np.bincount(words, chosen) / np.bincount(words)
    assert np.bincount(words).max() > 1
    assert set(shares) == {0, 1}
    assert shares.mean() == pytest.approx(0.15, abs=0.02)


def test_a_tokenizer_without_a_mask_token_is_refused():
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = None
    with pytest.raises(UserError, match="needs a mask token"):
        Mlm(Job(MlmConfig(name="mlm"), tokenizer, 0, 128, False))


def decoded(dataset, tokenizer, index=0):
    return [tokenizer.decode(part) for part in dataset.read(index).split()]


PROMPT, REPLIES = chat("the hill"), [chat("", text)[1:] for text in ("a bird", "a stone")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": PROMPT, "chosen": REPLIES[0], "rejected": REPLIES[1]},
        {"prompt": PROMPT, "chosen": REPLIES[0][0], "rejected": "a stone"},
        {"prompt": "the hill", "chosen": REPLIES[0], "rejected": REPLIES[1]},
        {"chosen": PROMPT + REPLIES[0], "rejected": PROMPT + REPLIES[1]},
        {"prompt": "the hill", "chosen": PROMPT + REPLIES[0], "rejected": PROMPT + REPLIES[1]},
        {"input": {"messages": PROMPT}, "preferred_output": REPLIES[0], "non_preferred_output": REPLIES[1]},
    ],
)
def test_every_spelling_of_a_chat_pair_gives_the_same_example_and_unpairs_into_votes(tmp_path, tokenizer, row):
    prompt, replies = (
        "<|im_start|>user\nthe hill<|im_end|>\n<|im_start|>assistant\n",
        ["a bird<|im_end|>", "a stone<|im_end|>"],
    )
    assert decoded(prepared_rows(tmp_path, [row], tokenizer, "pairs"), tokenizer) == [prompt, *replies]
    votes = prepared_rows(tmp_path, [row], tokenizer, "unpaired")
    assert [(decoded(votes, tokenizer, i), votes.read(i).label) for i in range(2)] == [
        ([prompt, replies[0]], True),
        ([prompt, replies[1]], False),
    ]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("the bird sleeps", "the bird slowly", "the bird"),
        ("the bird", "the bird flies", "the"),
        ("the hill  on", "the hill  over", "the hill"),
        ("rain", "river", ""),
    ],
)
def test_an_implicit_prompt_ends_between_words_and_rebuilds_the_original(tmp_path, tokenizer, chosen, rejected, prompt):
    parts = decoded(prepared_rows(tmp_path, [{"chosen": chosen, "rejected": rejected}], tokenizer, "pairs"), tokenizer)
    assert parts[0] == f"<s>{prompt}"
    assert [parts[0] + ending for ending in parts[1:]] == [f"<s>{text}</s>" for text in (chosen, rejected)]


def test_a_long_prompt_keeps_its_end(tmp_path, tokenizer):
    row = {"prompt": "a" + " a" * 50 + " the", "chosen": " a", "rejected": " the"}
    dataset = prepared_rows(tmp_path, [row], tokenizer, "pairs", 16, max_prompt_length=3, shape="completion")
    assert decoded(dataset, tokenizer) == [" a a the", " a</s>", " the</s>"]
    assert dataset.stats.counts["truncated"] == 1
    assert prepared_rows(tmp_path, [row], tokenizer, "pairs", 16).stats.counts["dropped_for_length"] == 1


def test_only_the_last_reply_of_a_labelled_conversation_is_judged(tmp_path, tokenizer):
    dataset = prepared_rows(
        tmp_path, [{"messages": chat("a", "hill", "the", "rain"), "label": True}], tokenizer, "unpaired"
    )
    assert decoded(dataset, tokenizer)[1] == "rain<|im_end|>"


def test_labels_are_read_in_their_usual_spellings_and_no_others(tmp_path, tokenizer):
    def read(*labels):
        rows = [{"prompt": "a", "completion": " a", "label": label} for label in labels]
        dataset = prepared_rows(tmp_path, rows, tokenizer, "unpaired")
        return [dataset.read(index).label for index in range(len(labels))]

    assert read(False, "false", "FALSE ", 0, "0", 0.0, "no") == [False] * 7
    assert read(True, "True", 1, "1", 1.0, "yes") == [True] * 6
    for label in ("maybe", 2, -1, "", [True], None):
        with pytest.raises(UserError, match=r"line 2: .*label"):
            read(True, label)


@pytest.mark.parametrize("size", [2, 3, 7])
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_the_kl_estimate_never_pairs_a_row_with_itself(size, batch_size):
    batches = Batches(Corpus([]), Order(size, 0, True), None, True, None, 0, 1, True)
    for start in range(0, 6 * size, batch_size):
        draws = batches.draws(start, min(start + batch_size, 6 * size))
        assert all(draw.previous != draw.example and 0 <= draw.previous < size for draw in draws)
        if len({draw.example for draw in draws}) == len(draws) > 1:
            assert [draw.previous for draw in draws] == [draw.example for draw in [draws[-1], *draws[:-1]]]


def test_kto_says_when_its_weights_do_not_offset_the_labels(tmp_path, tokenizer, caplog):
    def check(rows, **weights):
        objective = Kto(Job(KtoConfig(name="kto", **weights), tokenizer, 0, 64, False))
        objective.check(Corpus([prepared_rows(tmp_path, tiny.vote_rows(rows), tokenizer, "unpaired")]), "data.train")

    check(9, desirable_weight=0.5)
    assert not caplog.text
    check(9)
    assert "6 desirable and 3 undesirable" in caplog.text
    assert "desirable_weight: 0.5" in caplog.text
    with pytest.raises(UserError, match="needs two rows"):
        check(1)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"name": "dpo", "loss": "aot"}, "objective.loss: aot .* depend on how the batch is split"),
        ({"name": "dpo", "loss": "hinge", "label_smoothing": 0.1}, "no meaning for the hinge loss"),
        ({"name": "dpo", "betta": 1}, "Did you mean objective.beta"),
        ({"beta": 0.1}, "objective.beta: unknown key. It belongs to another objective"),
        ({"name": "dop"}, "causal, mlm, dpo, kto, orpo, simpo, distill, reward, classify or package.module:Class"),
        ({"name": "no.such:Thing"}, "cannot import no.such:Thing"),
        ({"name": "json:JSONDecoder"}, "not a subclass"),
    ],
)
def test_a_wrong_objective_is_named(shop, section, message):
    with pytest.raises(UserError, match=message):
        objective_class(load_config(shop.file, {"objective": section}).objective.name)
