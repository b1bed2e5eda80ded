"""Train a tiny Llama on two FSDP ranks, preempt it, and finish on three ZeRO-3 ranks. Downloads nothing."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast, set_seed
from transformers.utils.logging import disable_progress_bar

HOME = Path("runs/demo")
STEPS, PREEMPT_AT = 300, 180
CONFIG = f"""\
run_dir: {HOME}/run
model:
  path: {HOME}/model
  init: scratch
data:
  train: {HOME}/train.jsonl
  eval: {HOME}/eval.jsonl
  cache: {HOME}/cache
  max_length: 64
train:
  batch_size: 18
  micro_batch_tokens: 1024
  max_steps: {STEPS}
optimizer:
  lr: 5.0e-3
  warmup_steps: 20
eval:
  every_steps: 60
  every_epoch: false
"""


def make_inputs() -> None:
    """The prose of Python's own language reference, a tokenizer learnt from it, and an architecture."""
    paragraphs = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
    prose = list(dict.fromkeys(text for text in paragraphs if re.fullmatch(r"[A-Z][^|=*>]{80,}\.", text)))
    for name, rows in (("train", [t for n, t in enumerate(prose) if n % 20]), ("eval", prose[::20])):
        (HOME / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in rows))

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(prose, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(HOME / "model")
    LlamaConfig(
        vocab_size=1024,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    ).save_pretrained(HOME / "model")
    (HOME / "demo.yaml").write_text(CONFIG)


def train(*arguments: str) -> subprocess.Popen[bytes]:
    print(f"\n$ unbroken train {HOME}/demo.yaml {' '.join(arguments)}", flush=True)
    command = [sys.executable, "-m", "unbroken", "train", f"{HOME}/demo.yaml", *arguments]
    return subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})  # the same on any machine


def losses() -> list[float]:
    file = HOME / "run/metrics.jsonl"
    return [json.loads(line)["loss"] for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def expect(process: subprocess.Popen[bytes], code: int) -> None:
    print(f"[exit {process.wait()}]")
    if process.returncode != code:
        sys.exit(f"The demo expected exit code {code}.")


def plot(curve: list[float], preempted: int, per_column: int = 5, height: int = 12) -> None:
    columns = [fmean(curve[start : start + per_column]) for start in range(0, len(curve), per_column)]
    low, row_height = min(columns), (max(columns) - min(columns)) / (height - 1)
    print(f"\nLoss over {len(curve)} steps: o on 2 FSDP ranks, then from step {preempted + 1} x on 3 ZeRO-3 ranks")
    for row in reversed(range(height)):
        marks = ("o" if number * per_column < preempted else "x" for number in range(len(columns)))
        line = "".join(m if round((v - low) / row_height) == row else " " for m, v in zip(marks, columns, strict=True))
        print(f"{low + row * row_height:5.2f} |{line}")


def sample(prompt: str) -> None:
    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(HOME / "run/export")
    model = AutoModelForCausalLM.from_pretrained(HOME / "run/export")
    set_seed(0)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, min_new_tokens=30, max_new_tokens=60, do_sample=True, top_k=5, pad_token_id=0)
    print(f"\nFrom the export, through plain transformers:\n{tokenizer.decode(tokens[0], skip_special_tokens=True)}")


def main() -> None:
    if (HOME / "demo.yaml").exists():  # an earlier demo
        shutil.rmtree(HOME)
    HOME.mkdir(parents=True, exist_ok=True)
    make_inputs()

    first = train("--nproc", "2")
    while first.poll() is None and len(losses()) < PREEMPT_AT:
        time.sleep(0.05)
    first.send_signal(signal.SIGTERM)
    expect(first, 75)
    preempted = len(losses())

    expect(train("engine.name=deepspeed", "--nproc", "3"), 0)
    plot(losses(), preempted)
    sample("If the class")


if __name__ == "__main__":
    main()
