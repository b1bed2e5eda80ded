"""What one rank holds under each engine, worked out from a model's skeleton."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedModel

from unbroken.models.head import CHUNK_LOGITS
from unbroken.models.skeleton import blocks
from unbroken.training import tuning

ENGINES = ("fsdp", "zero3", "zero3_offload", "zero2", "zero2_offload", "zero1", "ddp")
# The CUDA context, NCCL's buffers, and what the allocator cannot use.
_RESERVE_BYTES, _FRAGMENTATION = 3 * 2**30, 0.05


@dataclass(frozen=True)
class Size:
    """In parameters: those that train, those that do not, the largest block, all outside the blocks, and the head."""

    trained: int
    frozen: int
    block: int
    root: int
    head: int
    head_trains: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        total, head = sum(p.numel() for p in model.parameters()), model.get_output_embeddings().weight
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        each = [sum(p.numel() for p in block.parameters()) for block in blocks(model)]
        return cls(trained, total - trained, max(each, default=0), total - sum(each), head.numel(), head.requires_grad)

    @property
    def total(self) -> int:
        return self.trained + self.frozen


def state_bytes(
    size: Size, engine: str, ranks: int, shard_size: int | None, width: int, reference: int
) -> dict[str, float]:
    """What stays on the device between steps, and the gradients.

    `width` is the bytes of a working value, and `reference` the parameters of a frozen copy.
    """
    shards = min(shard_size or ranks, ranks) if engine == "fsdp" else ranks
    copy = 4 * reference if engine == "ddp" else width * reference / shards
    return _policy_bytes(size, engine, shards, width) | {"reference": copy}


def _policy_bytes(size: Size, engine: str, shards: int, width: int) -> dict[str, float]:
    trained = size.trained
    if engine == "ddp":
        return {"weights": 4 * size.total, "gradients": 4 * trained, "optimizer": 8 * trained}
    if engine == "fsdp":
        weights = (4 * trained + width * size.frozen) / shards
        return {"weights": weights, "gradients": 4 * trained / shards, "optimizer": 8 * trained / shards}
    # Stages 1 and 2 keep a working copy beside the master weights, even in fp32.
    by_stage = {"zero3": width * (size.total if width < 4 else size.frozen) / shards, "zero3_offload": 0}
    working = by_stage.get(engine, width * size.total)
    resident = 0 if engine.endswith("offload") else trained / shards
    # In half precision, stage 2 adds up its share of the gradients on the device even under offload.
    gradients = 4 * {"zero1": trained, "zero2_offload": trained / shards * (width < 4)}.get(engine, resident)
    return {"weights": working + 4 * resident, "gradients": gradients, "optimizer": 8 * resident}


def host_bytes(size: Size, ranks: int, width: int) -> dict[str, float]:
    """One rank's, under the engines that offload: weights, moments, gradients and the buffers they pass through."""
    return {
        "zero2_offload": (16 + width) * size.trained / ranks,
        "zero3_offload": (20 * size.trained + width * size.total) / ranks,
    }


def working_bytes(
    model: PreTrainedModel, size: Size, engine: str, width: int, tokens: int, recompute: bool | str, fast: bool
) -> dict[str, float]:
    """What a micro-batch of `tokens` adds at its peak. These are rougher than `state_bytes`."""
    config = model.config.get_text_config()
    logits = min(tokens * config.vocab_size, CHUNK_LOGITS["cuda"]) if fast else tokens * config.vocab_size
    head = 12 * logits + (4 + width) * size.head * size.head_trains
    transient: float
    if engine == "ddp":  # autocast's copies
        transient = width * size.total * (width < 4)
    elif engine == "fsdp" or engine.startswith("zero3"):  # a block, the next one, and a gradient on its way out
        transient = (
            width * (size.root + 2 * size.block) + (width + 4) * max(size.root, size.block) * size.trained / size.total
        )
    else:  # buckets
        transient = 4 * min(size.trained, 5 * 10**8)
    return {"activations": tuning.activation_bytes(config, tokens, width, recompute) + head, "in transit": transient}


def reserve_bytes(parts: dict[str, float]) -> float:
    return _RESERVE_BYTES + _FRAGMENTATION * sum(parts.values())
