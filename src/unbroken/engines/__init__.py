"""Engines place the scorer and its optimizer across ranks. All of them stand behind `Engine`."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from unbroken.config.schema import EngineConfig, OptimizerConfig
from unbroken.engines.ddp import DdpEngine, Replicated, Unsharded, UnshardedEngine
from unbroken.engines.fsdp import FsdpEngine, Sharded
from unbroken.engines.protocol import DTYPES, Engine, Frozen, Setup
from unbroken.engines.zero_config import zero_config
from unbroken.errors import UserError
from unbroken.models.parallel.mesh import Mesh
from unbroken.models.scorer import Scorer
from unbroken.optim import update_rule

if TYPE_CHECKING:
    from unbroken.engines.zero import ZeroEngine


def check_engine(setup: Setup) -> None:
    """Refuse what cannot start, before anything slow has been done."""
    config = setup.config
    update_rule(setup.optimizer)
    if config.name == "deepspeed":
        if find_spec("deepspeed") is None:
            raise UserError("engine.name: deepspeed is not installed. Run: pip install 'deepspeed>=0.20.3,<0.21'")
        zero_config(config.config, setup.optimizer, setup.dtype, setup.batch_size)


def engine_kind(config: EngineConfig, optimizer: OptimizerConfig, dtype: torch.dtype, batch_size: int) -> str:
    """Return the engine's name in the memory model: fsdp, ddp, or a ZeRO stage such as zero2 or zero3_offload.

    A config that offloads less than its stage's preset counts as offloading nothing, which overestimates its memory.
    """
    if config.name != "deepspeed":
        return config.name
    zero = zero_config(config.config, optimizer, dtype, batch_size)["zero_optimization"]
    stage = zero["stage"]
    if stage == 2 and "offload_optimizer" in zero:
        return "zero2_offload"
    if stage == 3 and "offload_optimizer" in zero and "offload_param" in zero:
        return "zero3_offload"
    return f"zero{stage}"


def zero_engine() -> "type[ZeroEngine]":
    """Import it, which takes seconds. On CPUs DeepSpeed warns that it has found no GPU, unless it is told so."""
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    from unbroken.engines.zero import ZeroEngine

    return ZeroEngine


def start_engine(scorer: Scorer, setup: Setup) -> Engine:
    """Place a meta scorer and its optimizer on the ranks."""
    if setup.config.name == "deepspeed":
        config = zero_config(setup.config.config, setup.optimizer, setup.dtype, setup.batch_size)
        return zero_engine()(scorer, setup, config)
    if setup.config.name == "ddp":
        return DdpEngine(scorer, setup)
    if setup.mesh.shard == 1:
        return UnshardedEngine(scorer, setup)
    return FsdpEngine(scorer, setup)


def start_frozen(scorer: Scorer, setup: Setup) -> Frozen:
    """Place a meta scorer that never trains. With no optimizer state to partition, FSDP2 serves for ZeRO too."""
    scorer.requires_grad_(False).eval()
    if setup.config.name == "ddp":
        return Replicated(scorer, setup)
    if setup.mesh.shard == 1 or (setup.replicates_frozen and setup.mesh.expert == 1):
        return Unsharded(scorer, setup)
    return Sharded(scorer, setup)


__all__ = ["DTYPES", "Engine", "Frozen", "Mesh", "Setup", "check_engine", "engine_kind", "start_engine", "start_frozen"]
