"""The benchmark's inputs: one model, one tokenizer, and real text in the shape that each job takes."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, set_seed

BATCH_SIZE = 8
STEPS = 4  # the first warms up and is not timed
MAX_LENGTH = {"pretraining": 512, "sft": 1024}
VOCABULARY = 8192
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build(folder: Path, text_file: Path, chat_file: Path) -> None:
    """Write `model/` and one JSONL file for each job. `chat_file` is in OpenAI's preference format."""
    text = text_file.read_text()
    pairs = [json.loads(line) for line in chat_file.read_text().splitlines()]
    tokenizer = train_tokenizer([text, *(row["preferred_output"][0]["content"] for row in pairs)], VOCABULARY)
    tokenizer.save_pretrained(folder / "model")
    set_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=384, intermediate_size=1024, num_hidden_layers=6, num_attention_heads=6
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")

    ids, window, count = tokenizer(text)["input_ids"], MAX_LENGTH["pretraining"], BATCH_SIZE * STEPS
    chats = [{"prompt": row["input"]["messages"], "completion": row["preferred_output"]} for row in pairs]
    rows = {
        "pretraining": [{"input_ids": ids[start : start + window]} for start in range(0, count * window, window)],
        "sft": [row for row in chats if len(tokenizer.apply_chat_template(row["prompt"])["input_ids"]) < 1000][:count],
    }
    for job, listed in rows.items():
        (folder / f"{job}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))


def train_tokenizer(texts: list[str], size: int) -> PreTrainedTokenizerFast:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<pad>", chat_template=CHATML
    )
