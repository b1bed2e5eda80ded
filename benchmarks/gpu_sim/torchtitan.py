"""The published measurement that the cost model is checked on: Llama 3.1 8B on 8 H100s, from torchtitan's
docs/performance.md. It is eager FSDP2 with two sequences of 8,192 tokens a GPU, on cards capped at 500 W.
"""

from collections import Counter
from dataclasses import replace

from torch.utils.checkpoint import CheckpointPolicy

from gpu_sim import costs
from unbroken.models import recompute

TOKENS_PER_SECOND = 5762
JOB = ("causal", "8B", 2, 8192, {})
RANKS = 8
CHANGES = {"train.compile": False, "train.activation_checkpointing": "selective", "train.micro_batch_tokens": 16384}
CHANGES |= {"train.offload_activations": False}
# Those cards have HBM2e, at 2.4 TB/s where the usual H100's data sheet has 3.35.
_MEMORY_SHARE = 2.4 / 3.35


def install() -> costs.Hardware:
    """Recompute every second matrix product, as that run did, and return its hardware."""
    keeps_costly = recompute._keeps_costly
    products: Counter[bool] = Counter()

    def policy(context, operation, *args, **kwargs) -> CheckpointPolicy:
        if "attention" not in str(operation) and keeps_costly(context, operation) == CheckpointPolicy.MUST_SAVE:
            place = products[context.is_recompute] % 7  # a Llama block has seven
            products[context.is_recompute] += 1
            return CheckpointPolicy.PREFER_RECOMPUTE if place % 2 else CheckpointPolicy.MUST_SAVE
        return keeps_costly(context, operation)

    recompute._keeps_costly = policy
    return replace(costs.H100, memory_bytes=_MEMORY_SHARE * costs.H100.memory_bytes)
