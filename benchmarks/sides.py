"""One job, once, as unbroken runs it and as its peer does: TRL, or the transformers Trainer."""

import json
import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from measure import pass_turn

LEARNING_RATE = 1e-4
# The small models of the benchmarks would not be sharded by default.
SHARDED = {"engine.shard_size": None, "engine.keep_gathered": False}


def our_config(job: dict, scratch: str, changes: dict):
    import unbroken

    has_weights = (Path(job["model"]) / "model.safetensors").exists()
    settings = {
        "run_dir": f"{scratch}/run",
        "model": {"path": job["model"], "lora": job["lora"], "init": "pretrained" if has_weights else "scratch"},
        "objective": {"name": job["objective"]},
        "data": {"train": job["rows"], "cache": scratch, "max_length": job["max_length"], "shuffle": False},
        "train": {"batch_size": job["batch_size"], "max_steps": job["steps"], "precision": job["precision"]},
        "optimizer": {"lr": LEARNING_RATE},
    }
    settings["model"]["quantize"] = job.get("quantize")
    Path(scratch, "job.json").write_text(json.dumps(settings))
    return unbroken.load_config(f"{scratch}/job.json", changes)


def summary(lines: list[dict]) -> dict:
    timed = lines[1:]
    return {
        "seconds": sum(line["step_seconds"] for line in timed),
        "waited": sum(line["data_wait_seconds"] for line in timed),
        "tokens": sum(line["tokens"] for line in timed),
        "tera_flops": sum(line["tflops"] * line["step_seconds"] for line in timed),
        "losses": [line["loss"] for line in lines],
        "step_tokens": [line["tokens"] for line in lines],
    }


def ours(job: dict, changes: dict, shared: str) -> dict:
    """`shared` is an empty folder that all ranks are given."""
    import unbroken
    from unbroken.training.step import TrainStep

    step = TrainStep.step

    def step_and_pass(*arguments):
        taken = step(*arguments)
        pass_turn()
        return taken

    pass_turn()
    with tempfile.TemporaryDirectory() as scratch, patch.object(TrainStep, "step", step_and_pass):
        unbroken.train(our_config(job, scratch, changes | {"run_dir": f"{shared}/run", "data.cache": shared}))
    return summary([json.loads(line) for line in Path(shared, "run/metrics.jsonl").read_text().splitlines()])


def peer(job: dict, micro_batch: int, options: dict) -> dict:
    """Precomputing the reference is counted, for the share of the rows that are in timed steps."""
    import transformers

    ends = []
    if options.get("fsdp"):
        _allow_fsdp_on_cpu()

    class Clock(transformers.TrainerCallback):
        def on_log(self, *arguments, **others):  # which has waited for the loss, on a GPU too
            ends.append(time.perf_counter())
            pass_turn()

    pass_turn()
    with tempfile.TemporaryDirectory() as scratch:
        trainer, precomputing = _trainer(job, peer_arguments(job, micro_batch, scratch) | options)
        trainer.add_callback(Clock())
        trainer.train()
    first = next(trainer.model.parameters())
    assert hasattr(first, "to_local") == ("fsdp" in options)
    assert hasattr(first, "ds_id") == ("deepspeed" in options)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    result = {"seconds": ends[len(lines) - 1] - ends[0] + precomputing * (1 - 1 / job["steps"])}
    result["precomputing"] = precomputing
    if options.get("packing"):  # its steps hold other rows
        so_far = [0, *(line["num_tokens"] for line in lines)]
        return result | {"tokens": so_far[-1] - so_far[1], "step_tokens": [b - a for a, b in pairwise(so_far)]}
    return result | {"losses": [line["loss"] for line in lines]}


def _allow_fsdp_on_cpu() -> None:
    """accelerate would fall back to DDP without a word."""
    from accelerate.state import AcceleratorState, DistributedType

    original = AcceleratorState.__init__

    def with_fsdp(self, *arguments, **options):
        original(self, *arguments, **options)
        if options.get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, options["fsdp_plugin"]

    AcceleratorState.__init__ = with_fsdp


def _fit_for_fsdp(bert) -> dict:
    """accelerate would shard tied parameters apart: the embeddings, and a second, unused name of the output bias."""
    del bert.cls.predictions.bias
    for ties in (bert._tied_weights_keys, bert.all_tied_weights_keys):
        ties.pop("cls.predictions.decoder.bias")
    return {"fsdp_config": {"transformer_layer_cls_to_wrap": ["BertLayer"]}}


def peer_arguments(job: dict, micro_batch: int, scratch: str) -> dict:
    import torch

    return {
        "output_dir": scratch,
        "max_steps": job["steps"],
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job["batch_size"] // micro_batch // int(os.environ.get("WORLD_SIZE", 1)),
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "cosine",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": job["precision"] == "bf16",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _trainer(job: dict, arguments: dict):
    """The trainer, and the seconds that it spent on the reference before training."""
    import transformers

    transformers.TrainingArguments.n_gpu = 1 - arguments["use_cpu"]  # or it would spread over every GPU that it sees
    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(job["model"]), _model(job)
    if job["objective"] == "mlm" and arguments.get("fsdp"):
        arguments |= _fit_for_fsdp(model)
    if arguments.pop("plain_trainer", False) or job["objective"] == "mlm":
        rows = [row if "input_ids" in row else dict(tokenizer(row["prompt"] + row["completion"])) for row in rows]
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=job["objective"] == "mlm")
        return transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, rows), 0.0

    import trl
    from datasets import Dataset

    Dataset.shuffle = lambda self, *_, **__: self  # KTO shuffles whatever it is told, and must see the same rows
    name = {"causal": "SFT", "dpo": "DPO", "kto": "KTO"}[job["objective"]]
    trainer, spent = getattr(trl, f"{name}Trainer"), []
    if arguments.get("precompute_ref_log_probs"):
        precompute = trainer._precompute_ref_logps

        def timed(*given, **others):
            began = time.perf_counter()
            result = precompute(*given, **others)
            spent.append(time.perf_counter() - began)
            return result

        trainer._precompute_ref_logps = timed
    needs_copy = name != "SFT" and not job["lora"] and not arguments.get("precompute_ref_log_probs")
    reference = {"ref_model": _model(job)} if needs_copy else {}  # before the arguments switch ZeRO-3 on
    built = trainer(
        model=model,
        args=getattr(trl, f"{name}Config")(max_length=job["max_length"], **arguments),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        **reference,
    )
    assert spent or not arguments.get("precompute_ref_log_probs")
    return built, sum(spent)


def _model(job: dict):
    import torch
    import transformers

    family = transformers.AutoModelForMaskedLM if job["objective"] == "mlm" else transformers.AutoModelForCausalLM
    if job.get("quantize"):
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=job["quantize"])
        model = family.from_pretrained(job["model"], quantization_config=four_bits, dtype=torch.float32)
    elif (Path(job["model"]) / "model.safetensors").exists():
        model = family.from_pretrained(job["model"])
    else:
        frozen = torch.bfloat16 if job["lora"] and job["precision"] == "bf16" else torch.float32
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = family.from_config(transformers.AutoConfig.from_pretrained(job["model"]), dtype=frozen)
    if not job["lora"]:
        return model
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(r=job["lora"]["r"], target_modules="all-linear", task_type="CAUSAL_LM")
    )
