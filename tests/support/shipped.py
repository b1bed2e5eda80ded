"""Tokenizers in the files that their makers ship, and runs that are short enough to train in the test's process."""

import base64
import json
import random

import sentencepiece

import unbroken
from tests.support import tiny

TEXT = "the small bird flies over the river"
CHAT = [{"role": "user", "content": "the red stone"}, {"role": "assistant", "content": "rain falls"}]
_SENTENCES = [tiny.sentence(random.Random(seed)) for seed in range(200)]
_MISTRALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"]
_MISTRALS += ["[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"]
_MISTRALS += ["[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"]


def _write(file, document):
    file.write_text(json.dumps(document))


def bpe(folder, tokenizer_class="PreTrainedTokenizerFast", wrap="<s> $A"):
    """As transformers 4 writes it."""
    tiny.tokenizer(wrap=wrap).backend_tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    settings = {"tokenizer_class": tokenizer_class, "unk_token": None, "chat_template": tiny.CHATML}
    _write(folder / "tokenizer_config.json", roles | settings | {"model_input_names": ["input_ids", "attention_mask"]})
    _write(folder / "special_tokens_map.json", roles)


def bytes_as_llama(folder):
    bpe(folder, "LlamaTokenizerFast")


def sentencepiece_alone(folder, tokenizer_class="LlamaTokenizer", **options):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_SENTENCES),
            model_writer=file,
            vocab_size=tiny.VOCABULARY,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
            **options,
        )
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    _write(folder / "tokenizer_config.json", roles | {"tokenizer_class": tokenizer_class, "add_bos_token": True})


def as_gemmas(folder):
    """With no space put before the text."""
    special = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "control_symbols": ["<mask>"]}
    sentencepiece_alone(folder, "GemmaTokenizer", add_dummy_prefix=False, **special)


def tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += dict.fromkeys(f" {word}"[:end].encode() for word in tiny.WORDS for end in range(2, len(word) + 2))
    pieces = pieces[: tiny.VOCABULARY - len(_MISTRALS)]
    settings = {"pattern": r" ?\p{L}+| ?[^\s\p{L}]+|\s+", "version": "v7", "num_vocab_tokens": len(pieces)}
    settings |= {"default_vocab_size": tiny.VOCABULARY, "default_num_special_tokens": len(_MISTRALS)}
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    special = [{"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(_MISTRALS)]
    _write(folder / "tekken.json", {"config": settings, "vocab": vocabulary, "special_tokens": special})


def save(model, write_tokenizer, folder):
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def train(base, folder, settings=None, rows=None):
    """Train for a step, fast enough for the weights to show it, and return the export."""
    folder.mkdir(parents=True, exist_ok=True)
    data = tiny.write_rows(folder / "rows.jsonl", rows or tiny.text_rows(8))
    job = {"run_dir": str(folder / "run"), "model": {"path": str(base)}, "optimizer": {"lr": 1e-2}}
    job |= {"data": {"train": data, "cache": str(folder / "cache"), "max_length": 64, "workers": 1}}
    _write(folder / "job.json", job | {"train": {"batch_size": 2, "max_steps": 1}})
    unbroken.train(unbroken.load_config(folder / "job.json", settings or {}))
    return folder / "run/export"
