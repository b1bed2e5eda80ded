"""Independent answers: a plain transformers loop, and TRL."""

from types import SimpleNamespace

import torch
from transformers import get_cosine_schedule_with_warmup


def plain_loop(model, batches, optimizer=None, loss_of=None):
    """The workshop's optimizer settings over batches of (input_ids, labels), each as one padded forward."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = optimizer or torch.optim.AdamW(groups, lr=3e-3)
    schedule = get_cosine_schedule_with_warmup(optimizer, 2, len(batches))
    lines = []
    for batch in batches:
        routed = {"output_router_logits": True} if router_weight(model) else {}
        output = SimpleNamespace(loss=loss_of(batch)) if loss_of else model(**padded(batch), **routed)
        output.loss.backward()
        loss = output.loss - router_weight(model) * output.aux_loss if routed else output.loss
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        lines.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": schedule.get_last_lr()[0]})
        if routed:
            lines[-1]["router_loss"] = (output.loss - loss).item()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return lines


def router_weight(model):
    return getattr(model.config.get_text_config(), "router_aux_loss_coef", 0) * (
        "llama4" not in model.config.model_type
    )


def padded(batch):
    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, value)

    ids, labels = zip(*batch, strict=True)
    return {
        "input_ids": pad(ids, 0),
        "labels": pad(labels, -100),
        "attention_mask": pad([[1] * len(r) for r in ids], 0),
    }


def labelled(tokenizer, row):
    prompt, whole = (
        tokenizer(text)["input_ids"] for text in (row["prompt"], row["prompt"] + row["completion"] + "</s>")
    )
    return whole[:64], [-100] * len(prompt) + whole[len(prompt) : 64]


def in_batches(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def trl_arguments(folder, batch_size, steps):
    """The workshop's settings, with the rows in the order of their file."""
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": batch_size,
        "max_steps": steps,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "lr_scheduler_type": "cosine",
        "max_length": 64,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def trl_lines(trainer):
    trainer.train()
    return [line for line in trainer.state.log_history if "grad_norm" in line]
