"""Tiny models, tokenizers and rows. Sizes are odd, so that nothing divides evenly among ranks."""

import json
import random
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedTokenizerFast

WORDS = ["the", "a", "small", "large", "red", "green", "river", "stone", "bird", "flies", "sleeps", "under", "over"]
WORDS += ["near", "quickly", "slowly", "and", "but", "rain", "falls", "on", "hill", "tree", "garden", "window"]
WORDS += ["morning", "evening", "light", "shadow"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# TRL also scores what follows a reply's stop token, so comparisons with it use this.
ENDS_AT_ITS_STOP = CHATML.replace("<|im_end|>\n", "<|im_end|>")
VOCABULARY = 331
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 130}
_GROUPED = _SHAPE | {"intermediate_size": 37, "num_key_value_heads": 2, "head_dim": 8}
_CALM = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "intermediate_size": 37}
CAUSAL = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "smollm3": _GROUPED | {"no_rope_layer_interval": 2},
    "qwen3": _GROUPED,
    "gpt2": _SHAPE | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": _SHAPE | {"intermediate_size": 37},
    "mistral": _GROUPED | {"sliding_window": 7},
    "gemma2": _GROUPED | {"sliding_window": 7, "attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.5},
    "cohere": _GROUPED | {"logit_scale": 0.3},
    "mixtral": _GROUPED | {"intermediate_size": 16, "num_local_experts": 12, "num_experts_per_tok": 2},
}
MASKED = {
    "bert": _SHAPE | _CALM,
    "roberta": _SHAPE | _CALM,
    "distilbert": _SHAPE | {"hidden_dim": 37, "dropout": 0.0, "attention_dropout": 0.0},
    "modernbert": _SHAPE | {"intermediate_size": 37, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
}


def sentence(rng, low=2, high=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def tokenizer(template=CHATML, wrap="<s> $A", pad="<pad>"):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    specials = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<mask>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([sentence(random.Random(seed)) for seed in range(200)], trainer)
    core.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=pad,
        mask_token="<mask>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def config(kind, **changes):
    settings = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings |= {"initializer_range": 0.1} | (CAUSAL | MASKED).get(kind, _GROUPED)
    return AutoConfig.for_model(kind, **settings | changes)


def model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    family = AutoModelForMaskedLM if kind in MASKED else AutoModelForCausalLM
    return family.from_config(config(kind, **changes))


def save_model(kind, folder, seed=0, **changes):
    model(kind, seed, **changes).save_pretrained(folder)
    tokenizer(wrap="<s> $A </s>" if kind in MASKED else "<s> $A").save_pretrained(folder)
    return folder


def completion_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": sentence(rng), "completion": " " + sentence(rng, 1, 20)} for _ in range(count)]


def text_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"text": sentence(rng, 3, 30)} for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def public_data(name):
    """A public dataset kept beside the checkout; the test is skipped without it."""
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return str(path)


def pair_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng), "chosen": " " + sentence(rng), "rejected": " " + sentence(rng)} for _ in range(count)
    ]


def vote_rows(count, seed=0):
    return [row | {"label": number % 3 > 0} for number, row in enumerate(completion_rows(count, seed))]


def labelled_rows(count, seed=0):
    return [row | {"label": WORDS[number % 3]} for number, row in enumerate(text_rows(count, seed))]
