"""Chooses the kernels of a run. Each must first match the plain computation on every rank's own device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from pydantic import TypeAdapter

from unbroken.config import Config
from unbroken.distributed import World
from unbroken.engines import Setup
from unbroken.engines.memory_model import Size
from unbroken.models import attention
from unbroken.models.mixers import is_recurrent, mixers
from unbroken.models.parallel import Parallel, RankGroup
from unbroken.models.scorer import NO_KERNELS, Kernels
from unbroken.models.self_check import Probe
from unbroken.models.start import StartingModel
from unbroken.objectives import objective_class
from unbroken.tracking.summary import Summary
from unbroken.training.auto_settings import preferred_tokens

# Enough for the compiler to tune its kernels as it would for any larger micro-batch.
_MOST_PROBE_TOKENS = 8192
_FEWEST_PROBE_TOKENS = 64


def choose_kernels(
    config: Config,
    models: list[StartingModel],
    setup: Setup,
    fast: bool,
    compiled: bool,
    report: Callable[[str], None],
    tile_tokens: int | None = None,
) -> Kernels:
    """Switch on each kernel that passes its check for all the `models`, of which the first is the one that trains.

    On rank 0, `report` is told of each that fails, and why.
    """
    world = setup.world
    attentions = attention.kernels.installed(world.device, setup.dtype) if fast else []
    if world.device.type == "cuda":  # nodes may have different packages, but must make the same checks
        absent = world.any(**{name: name not in attentions for name in attention.kernels.VARIABLE_LENGTH})
        attentions = [name for name in attentions if name not in absent]
    recurrent = fast and world.device.type == "cuda" and any(map(is_recurrent, mixers(models[0].skeleton())))
    dequantizes = (compiled or world.device.type == "cuda") and any(model.is_quantized for model in models)
    if not (attentions or recurrent or dequantizes or compiled):
        return NO_KERNELS
    probes = [_probe(config, model, setup, fast, trains=model is models[0]) for model in models]
    probes = [replace(probe, tile_tokens=tile_tokens) for probe in probes]
    adopt = partial(_adopt, probes, world, report)
    kernels = NO_KERNELS
    for name in attentions:
        kernels = adopt(name, kernels, replace(kernels, attention=(name, *kernels.attention)))
    if recurrent:
        kernels = adopt("the recurrent layers' kernels", kernels, replace(kernels, recurrent=True))
    if dequantizes:
        kernels = adopt("fused dequantization", kernels, replace(kernels, fused_nf4=True))
    if compiled and fast:
        kernels = adopt("the fused head", kernels, replace(kernels, fused_head=True))
    if compiled:
        kernels = adopt("compiled blocks", kernels, replace(kernels, compiled_blocks=True))
    return kernels


def _adopt(
    probes: list[Probe], world: World, report: Callable[[str], None], name: str, trusted: Kernels, candidate: Kernels
) -> Kernels:
    """Return `candidate` if it passes on every rank, and otherwise `trusted`, on every rank."""
    reasons = (probe.unsupported_reason(trusted, candidate) for probe in probes)
    reason = world.each(lambda: next(filter(None, reasons), None))
    if not world.any(failed=reason is not None):
        return candidate
    failures = [(rank, each) for rank, each in enumerate(world.collect(reason)) if each]
    if failures:
        rank, cause = failures[0]
        report(f"Going without {name}, which failed the start-up check on rank {rank}: {cause}.")
    return trusted


def _probe(config: Config, model: StartingModel, setup: Setup, fast: bool, trains: bool) -> Probe:
    device = setup.world.device
    mesh = setup.mesh
    tokens = preferred_tokens(config.train, Size.of(model.skeleton()), fast, device.type)
    return Probe(
        skeleton=model.skeleton if trains else lambda: model.skeleton().requires_grad_(False),
        masked=model.masked,
        fast=fast,
        training=trains and not objective_class(config.objective.name).uses_reference,
        device=device,
        dtype=setup.dtype,
        autocast=setup.config.name == "ddp" and setup.dtype != torch.float32,
        tokens=min(max(tokens, _FEWEST_PROBE_TOKENS), _MOST_PROBE_TOKENS),
        max_length=config.data.max_length,
        parallel=Parallel(
            context=RankGroup(mesh.context, mesh.context_rank) if mesh.context > 1 else None,
            experts=RankGroup(1, 0) if mesh.expert > 1 else None,
        ),
    )


def proven_kernels(events: Summary, nodes: list[str]) -> Kernels | None:
    """Return the kernels that this command's last start chose, if it has checked them on all of these nodes."""
    ready = events.last_ever.get("ready", {})
    if ready.get("attempt") not in events.attempts_of_launch or not set(nodes) <= set(ready.get("nodes", ())):
        return None
    return TypeAdapter(Kernels).validate_python(ready["kernels"])
