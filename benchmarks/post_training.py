"""Distillation, reward models and classifiers: their speed beside their peers, and what they learn from real data.

`speed` times five steps of each side in turns, in fp32, after one that is not timed. The peers are TRL's RewardTrainer,
the Trainer, and the Trainer with a KL over the targets' whole logits. Each runs at several micro-batch sizes.
The Trainer logs a classifier's loss times its number of micro-batches, and dropout differs, so those do not compare.
`learning` trains on the public files with the defaults, and scores rows that were held out.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from measure import in_turns, pass_turn, table
from sides import LEARNING_RATE, ours

STEPS = 6
_LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True, "pad_token_id": 0}
_STUDENT = _LLAMA | {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
_TEACHER = _LLAMA | {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6}
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "distilbert/distilbert-base-uncased"
SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def judged(data: Path) -> list[dict]:
    """Intel's Orca pairs, under TRL's names."""
    rows = map(json.loads, (data / "openai_dpo.jsonl").read_text().splitlines())
    return [
        {"prompt": row["input"]["messages"], "chosen": row["preferred_output"], "rejected": row["non_preferred_output"]}
        for row in rows
    ]


def answers(pairs: list[dict]) -> list[dict]:
    """Each answer by itself, labelled with the side that it was on."""
    return [{"text": row[side][-1]["content"], "label": side} for row in pairs for side in ("chosen", "rejected")]


def write(file: Path, rows: list[dict]) -> str:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def speed_jobs(data: Path, folder: Path) -> dict[str, tuple[dict, dict, list[int]]]:
    """Each is a job, our changes to its config, and the peer's micro-batch sizes. All weights are random."""
    import transformers

    def saved(name: str, family, config, tokenizer) -> str:
        family.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        return str(folder / name)

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    causal, classifier = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
    student = saved("student", causal, transformers.LlamaConfig(vocab_size=128256, **_STUDENT), tokenizer)
    teacher = saved("teacher", causal, transformers.LlamaConfig(vocab_size=128256, **_TEACHER), tokenizer)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_labels=1, **_TEACHER | {"pad_token_id": 2})
    reward = saved("reward", classifier, config, tokenizer)
    config = transformers.AutoConfig.from_pretrained(
        ENCODER, dim=384, hidden_dim=1536, id2label={0: "chosen", 1: "rejected"}
    )
    encoder = saved("encoder", classifier, config, transformers.AutoTokenizer.from_pretrained(ENCODER))

    ids = tokenizer((data / "wikitext2_valid.txt").read_text()[:60_000])["input_ids"]
    windows = [{"input_ids": ids[start : start + 1024]} for start in range(0, STEPS * 1024, 1024)]
    pairs = judged(data)

    def length(row: dict) -> int:
        chats = (row["prompt"] + row[side] for side in ("chosen", "rejected"))
        return max(len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats)

    def job(objective: str, model: str, rows: list[dict], batch_size: int, max_length: int) -> dict:
        file = write(folder / f"{objective}.jsonl", rows[: STEPS * batch_size])
        sizes = {"batch_size": batch_size, "max_length": max_length, "steps": STEPS}
        return {"objective": objective, "model": model, "rows": file, "lora": None, "precision": "fp32"} | sizes

    fitting = [row for row in pairs if length(row) <= 1024 and row["chosen"] != row["rejected"]]
    return {
        "distill": (
            job("distill", student, windows, 1, 1024) | {"teacher": teacher},
            {"objective.teacher": teacher},
            [1],
        ),
        "reward": (job("reward", reward, fitting, 8, 1024), {}, [1, 4]),
        "classify": (job("classify", encoder, answers(pairs), 16, 256), {}, [1, 4, 16]),
    }


def peer(job: dict, micro_batch: int) -> dict:
    import transformers
    from sides import peer_arguments

    class Turns(transformers.TrainerCallback):
        def on_log(self, *_, **__):
            pass_turn()

    pass_turn()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
        trainer = _TRAINERS[job["objective"]](job, rows, peer_arguments(job, micro_batch, scratch))
        trainer.add_callback(Turns())
        trainer.train()
    return {"losses": [line["loss"] for line in trainer.state.log_history if "loss" in line]}


def _distilling(job: dict, rows: list[dict], arguments: dict):
    import torch
    import transformers

    student, teacher = (transformers.AutoModelForCausalLM.from_pretrained(job[key]) for key in ("model", "teacher"))

    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                theirs = teacher(**inputs).logits[0, :-1].log_softmax(-1)
            own = model(**inputs).logits[0, :-1].log_softmax(-1)
            return torch.nn.functional.kl_div(own, theirs, reduction="batchmean", log_target=True)

    return Distilling(student, transformers.TrainingArguments(**arguments), train_dataset=rows)


def _rewarding(job: dict, rows: list[dict], arguments: dict):
    import datasets
    import trl

    config = trl.RewardConfig(max_length=job["max_length"], **arguments)
    return trl.RewardTrainer(job["model"], config, train_dataset=datasets.Dataset.from_list(rows))


def _classifying(job: dict, rows: list[dict], arguments: dict):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(job["model"])
    labels = {name: number for number, name in model.config.id2label.items()}
    rows = [
        dict(tokenizer(row["text"], truncation=True, max_length=job["max_length"]), label=labels[row["label"]])
        for row in rows
    ]
    arguments = transformers.TrainingArguments(**arguments)
    return transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


_TRAINERS = {"distill": _distilling, "reward": _rewarding, "classify": _classifying}


def speed(data: Path, folder: Path, only: list[str]) -> None:
    rows = []
    for name, (job, changes, micro_batches) in speed_jobs(data, folder).items():
        if only and name not in only:
            continue
        calls = {"unbroken": (ours, job, changes, tempfile.mkdtemp(dir=folder))}
        calls |= {f"peer, micro-batches of {size}": (peer, job, size) for size in micro_batches}
        results = in_turns(calls)
        own = results["unbroken"]
        for side, result in results.items():
            ratios = [theirs / our for theirs, our in zip(result["turns"][1:STEPS], own["turns"][1:STEPS], strict=True)]
            relative = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            rows.append([name, side, relative, f"{result['peak_mib']:,.0f}", f"{result['losses'][-1]:.5f}"])
            print(*rows[-1], flush=True)
    table(["Job", "Side", "Relative time", "Peak MiB", f"Loss of step {STEPS}, at a rate of {LEARNING_RATE}"], rows)


def learning(data: Path, folder: Path, only: list[str]) -> None:
    import unbroken

    def trained(name: str, settings: dict) -> dict:
        settings = {"run_dir": str(folder / name), "data.cache": str(folder), "eval.every_epoch": False} | settings
        unbroken.train(unbroken.load_config({}, settings | {"eval.baseline": False}), nproc=1)
        return json.loads((folder / name / "metrics.jsonl").read_text().splitlines()[-1])

    rows = []
    if not only or "distill" in only:
        text = (data / "wikitext2_valid.txt").read_text()
        (folder / "train.txt").write_text(text[:160_000])
        (folder / "held.txt").write_text(text[-20_000:])
        student = {"model.path": "openai-community/gpt2", "model.init": "scratch", "train.batch_size": 1}
        student |= {"model.overrides": {"n_embd": 128, "n_layer": 2, "n_head": 2}, "data.max_length": 256}
        student |= {"data.train": str(folder / "train.txt"), "data.eval": str(folder / "held.txt")}
        alone = trained("alone", student)["eval_loss"]
        taught = trained("taught", student | {"objective": {"name": "distill", "teacher": "openai-community/gpt2"}})
        rows.append(["A student of gpt2", "loss", f"{taught['eval_nll_loss']:.3f}", f"{alone:.3f} on the text alone"])
    pairs = judged(data)
    if not only or "reward" in only:
        files = {
            "data.train": write(folder / "pairs.jsonl", pairs[:120]),
            "data.eval": write(folder / "held-pairs.jsonl", pairs[120:]),
        }
        settings = {"model.path": CHAT_MODEL, "objective.name": "reward", "data.max_length": 384, "train.batch_size": 4}
        accuracy = trained("reward", files | settings)["eval_accuracy"]
        rows.append(["A reward model", "accuracy", f"{accuracy:.1%}", "50% by chance"])
    if not only or "classify" in only:
        files = {"data.train": write(folder / "answers.jsonl", answers(pairs[:120]))}
        files["data.eval"] = write(folder / "held-answers.jsonl", answers(pairs[120:]))
        settings = {"model.path": SMALL_ENCODER, "objective.name": "classify", "data.max_length": 64, "train.epochs": 3}
        accuracy = trained("classify", files | settings | {"train.batch_size": 8})["eval_accuracy"]
        rows.append(["A classifier", "accuracy", f"{accuracy:.1%}", "50% for either class"])
    table(["Model", "Held-out", "Result", "Against"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with wikitext2_valid.txt and openai_dpo.jsonl")
    parser.add_argument("what", choices=["speed", "learning"])
    parser.add_argument("--only", action="append", choices=list(_TRAINERS), default=[])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "learning": learning}[arguments.what](arguments.data, Path(folder), arguments.only)


if __name__ == "__main__":
    main()
