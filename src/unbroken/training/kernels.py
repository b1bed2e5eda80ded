"""Chooses the kernels of a run. Each must first match the plain computation on every rank's own device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from pydantic import TypeAdapter
from transformers import PreTrainedModel

from unbroken.config import Config
from unbroken.data.fingerprint import fingerprint
from unbroken.data.load.pack import Pack
from unbroken.distributed import World
from unbroken.engines import Setup
from unbroken.memory.model import Size
from unbroken.models import attention
from unbroken.models.attention.kernels import FLASH_2, FLASH_3
from unbroken.models.build.meta_model import expert_layers
from unbroken.models.build.start import StartingModel
from unbroken.models.fast import grouped
from unbroken.models.fast.mixers import is_recurrent, kernel_packages, mixers
from unbroken.models.parallel import Parallel, RankGroup
from unbroken.models.self_check import Probe
from unbroken.models.transforms import NO_KERNELS, Kernels
from unbroken.objectives import objective_class
from unbroken.runs.state import DirectoryState
from unbroken.training.autotune import preferred_tokens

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
    on_gpu = _is_gpu(world.device)
    attentions = attention.kernels.installed(world.device, setup.dtype) if fast else []
    meta_models = []
    if on_gpu:
        attentions = _on_every_rank(world, {name: name in attentions for name in (FLASH_2, FLASH_3)})
        meta_models = [model.meta_model() for model in models]
    has_recurrences = any(is_recurrent(mixer) for meta_model in meta_models for mixer in mixers(meta_model))
    has_experts = any(expert_layers(meta_model) for meta_model in meta_models)
    dequantizes = (compiled or on_gpu) and any(model.is_quantized for model in models)
    if not (attentions or has_recurrences or has_experts or dequantizes or compiled):
        return NO_KERNELS
    probes = [_probe(config, model, setup, fast, trains=model is models[0]) for model in models]
    probes = [replace(probe, tile_tokens=tile_tokens) for probe in probes]
    adopt = partial(_adopt, probes, world, report)

    kernels = Kernels(looped_experts=has_experts)
    # These come first, since a plain recurrence takes much memory on the long packs of the other checks.
    if has_recurrences:
        wanted = _wanted_packages(meta_models)
        installed = _on_every_rank(world, wanted)
        for name in wanted:
            if name in installed:
                kernels = adopt(name, kernels, replace(kernels, recurrent_packages=(*kernels.recurrent_packages, name)))
            elif world.is_rank_zero:
                report(f"Going without {name}, which is not installed on every node.")
        if fast and len(kernels.recurrent_packages) == len(wanted):
            kernels = adopt("whole packs in the recurrent layers", kernels, replace(kernels, recurrent=True))
    if has_experts:
        # On the plain path the alternative is the model's own loop, which is slower even than torch's.
        worth_trying = grouped.has_kernel(world.device, setup.dtype) or not fast
        if _on_every_rank(world, {"grouped": worth_trying}):
            kernels = adopt("the experts' grouped product", kernels, replace(kernels, looped_experts=False))
    for name in attentions:
        kernels = adopt(name, kernels, replace(kernels, attention=(name, *kernels.attention)))
    if dequantizes:
        kernels = adopt("fused dequantization", kernels, replace(kernels, fused_nf4=True))
    if compiled and fast and not models[0].head:
        kernels = adopt("the fused head", kernels, replace(kernels, fused_head=True))
    if compiled:
        kernels = adopt("compiled blocks", kernels, replace(kernels, compiled_blocks=True))
    return kernels


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _on_every_rank(world: World, available: dict[str, bool]) -> list[str]:
    """Return the names that all ranks have. Nodes may differ in packages and GPUs, but must make the same checks."""
    absent = world.any(**{name: not is_here for name, is_here in available.items()})
    return [name for name in available if name not in absent]


def _wanted_packages(meta_models: list[PreTrainedModel]) -> dict[str, bool]:
    """Return the packages that have kernels for these models, and whether each is installed on this node."""
    packages: dict[str, bool] = {}
    for meta_model in meta_models:
        packages |= kernel_packages(meta_model)
    return packages


def _adopt(
    probes: list[Probe], world: World, report: Callable[[str], None], name: str, trusted: Kernels, candidate: Kernels
) -> Kernels:
    """Return `candidate` if it passes on every rank, and otherwise `trusted`, on every rank."""
    reasons = (probe.unsupported_reason(trusted, candidate) for probe in probes)
    reason = world.run_and_sync(lambda: next(filter(None, reasons), None))
    if not world.any(failed=reason is not None):
        return candidate
    failures = [(rank, each) for rank, each in enumerate(world.collect(reason)) if each]
    if failures:
        rank, cause = failures[0]
        report(f"Going without {name}, which failed the start-up check on rank {rank}: {cause}.")
    return trusted


def probe_pack(config: Config, model: StartingModel, setup: Setup, fast: bool) -> Pack:
    """Return the pack that the checks run, on the rank's device."""
    return _probe(config, model, setup, fast, trains=True).pack(model.meta_model()).to(setup.world.device)


def _probe(config: Config, model: StartingModel, setup: Setup, fast: bool, trains: bool) -> Probe:
    device = setup.world.device
    mesh = setup.mesh
    tokens = preferred_tokens(config.train, Size.of(model.meta_model()), fast, device.type)
    return Probe(
        meta_model=model.meta_model if trains else lambda: model.meta_model().requires_grad_(False),
        masked=model.saved_as.masked,
        fast=fast,
        training=trains and objective_class(config.objective.name).trains_with_dropout(),
        device=device,
        dtype=setup.dtype,
        autocast=setup.config.name == "ddp" and setup.dtype != torch.float32,
        tokens=min(max(tokens, _FEWEST_PROBE_TOKENS), _MOST_PROBE_TOKENS),
        max_length=config.data.length,
        parallel=Parallel(
            context=RankGroup(mesh.context, mesh.context_rank) if mesh.context > 1 else None,
            experts=RankGroup(1, 0) if mesh.expert > 1 else None,
        ),
    )


@dataclass(frozen=True)
class Verdict:
    """The kernels that passed their checks. That holds only under the same `conditions`, which are a fingerprint."""

    kernels: Kernels
    conditions: str


def conditions_of(setup: Setup, fast: bool, compiled: bool, tile_tokens: int | None) -> str:
    """Fingerprint all that the checks depend on, and that can change from one start of a command to the next."""
    mesh = setup.mesh
    return fingerprint(setup.config.name, str(setup.dtype), mesh.context, mesh.expert > 1, fast, compiled, tile_tokens)


def proven_kernels(state: DirectoryState, nodes: list[str]) -> Verdict | None:
    """Return the verdict of this command's last start, if that has checked the kernels on all of these nodes."""
    last = state.kernels
    if not last or last["attempt"] not in state.attempts_of_launch or not set(nodes) <= set(last["nodes"]):
        return None
    return TypeAdapter(Verdict).validate_python(last["verdict"])
