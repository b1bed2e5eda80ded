"""The models and data of the recipes that download nothing."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, MistralConfig, PreTrainedConfig, PreTrainedTokenizerFast

_BYTES_AND_EOS = 257
_IN_COMMON = {"num_attention_heads": 4, "tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0}


def write_demo(folder: Path) -> None:
    """Write the prose of Python's own language reference, a tokenizer learnt from it, and an architecture."""
    folder.mkdir()
    paragraphs = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
    prose = list(dict.fromkeys(text for text in paragraphs if re.fullmatch(r"[A-Z][^|=*>]{80,}\.", text)))
    for name, rows in (("train", [t for n, t in enumerate(prose) if n % 20]), ("eval", prose[::20])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))
    llama = LlamaConfig(vocab_size=1024, hidden_size=96, intermediate_size=256, num_hidden_layers=2, **_IN_COMMON)
    _write_model(folder / "model", llama, prose)


def write_characters(folder: Path) -> None:
    """Write a tokenizer with a token for each byte, and an architecture as large as nanoGPT's for CPUs."""
    mistral = MistralConfig(
        vocab_size=_BYTES_AND_EOS,
        hidden_size=128,
        intermediate_size=336,
        num_hidden_layers=4,
        num_key_value_heads=4,
        sliding_window=64,  # as long as it trains on, so that it can write more than that
        **_IN_COMMON,
    )
    _write_model(folder / "model", mistral, [])


def _write_model(folder: Path, config: PreTrainedConfig, texts: list[str]) -> None:
    """Write the architecture, and a tokenizer of its size that is learnt from the texts."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=config.vocab_size, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    config.save_pretrained(folder)
