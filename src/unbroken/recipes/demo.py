"""The demo's data and model, made from what every Python has, so that nothing is downloaded."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, PreTrainedTokenizerFast


def make_inputs(folder: Path) -> None:
    """Write the prose of Python's own language reference, a tokenizer learnt from it, and an architecture."""
    folder.mkdir()
    paragraphs = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
    prose = list(dict.fromkeys(text for text in paragraphs if re.fullmatch(r"[A-Z][^|=*>]{80,}\.", text)))
    for name, rows in (("train", [t for n, t in enumerate(prose) if n % 20]), ("eval", prose[::20])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(prose, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder / "model")
    LlamaConfig(
        vocab_size=1024,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    ).save_pretrained(folder / "model")
