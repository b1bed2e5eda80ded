"""Pretrains a small Llama on one pass over real text, with Muon and with AdamW, each at several rates.

The last twentieth of the text is held out. Muon's cost is fixed for each step, so its share falls as the batch grows.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from measure import in_process, table

RATES = (1e-3, 3e-3, 1e-2, 3e-2)
VOCABULARY = 4096
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}


def pretrain(folder: str, name: str, lr: float) -> dict:
    import unbroken

    run = Path(folder, f"{name}-{lr}")
    settings = {
        "run_dir": run,
        "model": {"path": f"{folder}/model", "init": "scratch"},
        "data": {"train": f"{folder}/train.txt", "eval": f"{folder}/eval.txt", "max_length": 256, "cache": folder},
        "train": {"batch_size": 8},
        "optimizer": {"name": name, "lr": lr, "weight_decay": 0.1, "betas": [0.9, 0.95], "warmup_ratio": 0.1},
    }
    unbroken.train(unbroken.load_config(settings))
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {
        "loss": lines[-1]["eval_loss"],
        "seconds": median(line["step_seconds"] for line in lines),
        "tokens": sum(line["tokens"] for line in lines),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as wikitext2_valid.txt; its last twentieth is held out")
    text = parser.parse_args().text.read_text()
    import jobs
    from transformers import LlamaConfig

    with tempfile.TemporaryDirectory() as folder:
        cut = text.index("\n", len(text) * 19 // 20)
        Path(folder, "train.txt").write_text(text[:cut])
        Path(folder, "eval.txt").write_text(text[cut:])
        jobs.train_tokenizer([text[:cut]], VOCABULARY).save_pretrained(f"{folder}/model")
        LlamaConfig(vocab_size=VOCABULARY, **SHAPE).save_pretrained(f"{folder}/model")
        results: dict[str, list[dict]] = {"adamw": [], "muon": []}
        for lr in RATES:
            for name, runs in results.items():
                runs.append(in_process(pretrain, folder, name, lr))
    print(f"Held-out loss after {results['adamw'][0]['tokens']:,} tokens.")
    seconds = {name: median(run["seconds"] for run in runs) for name, runs in results.items()}
    table(
        ["Optimizer", *(f"lr {lr:g}" for lr in RATES), "Step, seconds", "Relative"],
        (
            [
                name,
                *(f"{r['loss']:.3f}" for r in runs),
                f"{seconds[name]:.3f}",
                f"{seconds[name] / seconds['adamw']:.2f}",
            ]
            for name, runs in results.items()
        ),
    )


if __name__ == "__main__":
    main()
