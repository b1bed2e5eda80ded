"""A tiny job for each objective, for benchmarks in which the steps themselves should cost little."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from jobs import train_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, BertConfig, LlamaConfig

from unbroken import Config

OBJECTIVES = ("causal", "mlm", "dpo", "kto")
_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def build(folder: Path) -> None:
    words = " ".join(topics.values()).split()[:9000]
    texts = [" " + " ".join(words[start : start + 5 + start % 11]) for start in range(0, len(words), 15)]
    triples = list(zip(texts[::3], texts[1::3], texts[2::3], strict=True))
    rows = {
        "causal": [{"prompt": a, "completion": b} for a, b, _ in triples],
        "mlm": [{"text": text} for text in texts],
        "dpo": [{"prompt": a, "chosen": b, "rejected": c} for a, b, c in triples],
        "kto": [{"prompt": a, "completion": b, "label": len(c) % 2 == 0} for a, b, c in triples],
    }
    for objective, listed in rows.items():
        (folder / f"{objective}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))
    tokenizer = train_tokenizer(texts, _SHAPE["vocab_size"] - 1)
    AutoModelForCausalLM.from_config(LlamaConfig(**_SHAPE, attention_dropout=0.1)).save_pretrained(folder / "llama")
    AutoModelForMaskedLM.from_config(BertConfig(**_SHAPE)).save_pretrained(folder / "bert")
    for model in ("llama", "bert"):
        tokenizer.save_pretrained(folder / model)


def config(folder: Path, objective: str, engine: str) -> Config:
    return Config(
        run_dir=str(folder / "unused"),
        model={"path": str(folder / ("bert" if objective == "mlm" else "llama"))},
        objective={"name": objective},
        data={"train": str(folder / f"{objective}.jsonl"), "cache": str(folder / "cache"), "max_length": 64},
        train={"batch_size": 6},
        engine={"name": engine},
    )
