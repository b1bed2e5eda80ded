"""The jobs of the table."""

from dataclasses import dataclass, field

import synthetic

from gpu_sim.costs import Machine
from tests.support import families
from unbroken.gpus import GPUS
from unbroken.planning.forecast import Cluster

H100 = Machine(GPUS["h100"])


@dataclass(frozen=True)
class Case:
    """A job on a cluster.

    Attributes:
        job: As in `synthetic.ON_ONE_GPU`, with one data-parallel rank's batch.
        changes: Config keys.
        least_traced: The fewest blocks that may stand for the model.
        fused_head: Whether the head's softmax is one kernel when the blocks are compiled.
        recomputes_as_torchtitan: Whether every block keeps only attention and every second product.
    """

    job: tuple
    ranks: int = 1
    changes: dict = field(default_factory=dict)
    machine: Machine = H100
    least_traced: int = 0
    fused_head: bool = True
    recomputes_as_torchtitan: bool = False

    @property
    def cluster(self) -> Cluster:
        """Kills and storage have no bearing on a step."""
        return Cluster(self.ranks, self.machine.gpu, 4, 2e9, 300)


_1B = synthetic.ON_ONE_GPU["1B pretraining"]
_8B = ("causal", "8B", 8, 2048, {})
_8B_LORA = synthetic.ON_ONE_GPU["8B LoRA"]
_LORA = _8B_LORA[-1]
_NF4 = {"model.quantize": "nf4"}
_SAME_BITS = {"train.deterministic": True}
_A6000 = Machine(GPUS["rtx-a6000"])
CASES = {name: Case(job) for name, job in synthetic.ON_ONE_GPU.items()} | {
    "8B LoRA, FlashAttention-3": Case(_8B_LORA, machine=Machine(GPUS["h100"], flash_3=True)),
    "135M pretraining": Case(("causal", "135M", 8, 1024, {})),
    "1B pretraining, eager": Case(_1B, changes={"train.compile": False}),
    "1B pretraining, DDP": Case(_1B, changes={"engine.name": "ddp"}),
    "1B pretraining, RTX 4090": Case(_1B, 2, machine=Machine(GPUS["rtx-4090"])),
    "8B pretraining": Case(_8B, 8),
    "8B pretraining, length 8,192": Case(("causal", "8B", 2, 8192, {}), 8),
    # Muon deals whole matrices to the ranks, and a few blocks' would not go round evenly.
    "8B pretraining, Muon": Case(_8B, 8, {"optimizer.name": "muon"}, least_traced=8),
    "8B pretraining, Ethernet": Case(_8B, 16, machine=Machine(GPUS["h100"], network_gbps=100)),
    "8B LoRA, L40S": Case(_8B_LORA, 4, machine=Machine(GPUS["l40s"])),
    "Mixtral 8x7B": Case(("causal", "mixtral", 8, 2048, {}), 64),
    "Qwen3.5 9B": Case(("causal", "qwen3_5", 8, 2048, {}), 8),
    "Qwen3 30B-A3B": Case(("causal", "qwen3_moe", 8, 2048, {}), 16),
    "GLM-4.5-Air": Case(("causal", "glm4_moe", 2, 4096, {}), 64),
    "70B pretraining": Case(("causal", "70B", 4, 4096, {}), 512),
    "8B QLoRA": Case(_8B_LORA, changes=_NF4),
    "8B QLoRA, RTX 4080": Case(("causal", "8B", 4, 2048, _LORA), 1, _NF4, Machine(GPUS["rtx-4080"])),
    "70B QLoRA, RTX A6000": Case(("causal", "70B", 2, 4096, _LORA), 2, _NF4, _A6000),
    "Qwen3 30B-A3B QLoRA, RTX A6000": Case(("causal", "qwen3_moe", 4, 2048, _LORA), 1, _NF4, _A6000),
    "1B pretraining, same bits": Case(_1B, changes=_SAME_BITS),
    "8B pretraining, same bits": Case(_8B, 8, _SAME_BITS),
    "8B pretraining, 64 GPUs": Case(_8B, 64),
    "8B pretraining, 64 GPUs, same bits": Case(_8B, 64, _SAME_BITS),
    "8B at 128k": Case(("causal", "8B", 1, 2**17, {}), 8, {"engine.context_parallel": 8}),
    "8B at 1M": Case(("causal", "8B", 1, 2**20, {}), 8, {"engine.context_parallel": 8}),
    "8B LoRA at 256k": Case(("causal", "8B", 1, 2**18, _LORA)),
}

# Enough layers for one of each kind, on enough ranks that activations are much of the peak. Few would fit a GPU whole.
_CUT = {"train.activation_checkpointing": False, "train.micro_batch_tokens": 8192}
_CUT |= {"engine.shard_size": 64, "engine.keep_gathered": False, "engine.expert_parallel": 1}
_DEPTHS = {"gemma3": 6, "gemma4": 6, "nemotron_h": 8}


def _a_few_layers(family: str) -> Case:
    layers = _DEPTHS.get(family, 4)
    changes = _CUT | {"model.overrides.num_hidden_layers": layers}
    return Case(("causal", family, 4, 2048, {}), 64, changes, least_traced=layers)


FAMILIES = {family: _a_few_layers(family) for family in families.TEXTS}
