"""What a deterministic run settles, so that its bits depend on nothing but its config, its devices and its libraries.

The arithmetic is elsewhere: data/load/dealing.py cuts the micro-batches, engines/ordered.py adds their gradients,
exact.py takes the norm, and optim/aligned.py keeps the update the same wherever a shard ends.
"""

import logging
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from unbroken.config import Config
from unbroken.data.load.corpus import Corpus
from unbroken.data.load.dealing import Rechecks
from unbroken.distributed import World
from unbroken.memory.model import Size
from unbroken.models.transforms import Kernels
from unbroken.runs.recorder import Recorder
from unbroken.runs.run_dir import RunDir
from unbroken.runs.state import Conditions
from unbroken.training.autotune import preferred_tokens

log = logging.getLogger(__name__)

WHY_NOT = "why not"
_DEVICE = "device"
_SEVERAL = " | "
_LIBRARIES = ("unbroken", "torch", "triton", "transformers", "peft")
_AUTO_RECHECK = 0.02
# A GPU is nearly at its full speed with this many tokens. It gets twice as many if a node's GPUs all still have work.
_GPU_TOKENS = 4096
_GPUS_IN_A_NODE = 8


def with_micro_batch_tokens(config: Config, tokens: int) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_tokens": tokens})})


def with_the_saved_size(config: Config, saved: Config) -> Config:
    """Give a deterministic run that continues the micro-batches that it had, if its config leaves their size open."""
    stays_deterministic = config.train.deterministic is True and saved.train.deterministic is True
    if stays_deterministic and config.train.micro_batch_tokens == "auto" and saved.train.micro_batch_tokens != "auto":
        return with_micro_batch_tokens(config, saved.train.micro_batch_tokens)
    return config


def with_a_size(config: Config, size: Size, fast: bool, data: Corpus | None, device_type: str) -> Config:
    """Settle `train.micro_batch_tokens: auto` without regard to the ranks or their memory."""
    if not config.same_bits or config.train.micro_batch_tokens != "auto":
        return config
    tokens = preferred_tokens(config.train, size, fast, device_type)
    if device_type == "cuda":
        length = data.mean_length(config.data.weights) if data else config.data.length
        is_a_large_batch = config.batch_size * length >= _GPUS_IN_A_NODE * 2 * _GPU_TOKENS
        tokens = min(tokens, 2 * _GPU_TOKENS if is_a_large_batch else _GPU_TOKENS)
    return with_micro_batch_tokens(config, tokens)


def as_laid_out(config: Config) -> Config:
    """Return the config with the engine's keys as a run with the same bits takes them."""
    if not config.same_bits:
        return config
    keys: dict[str, object] = {"expert_parallel": 1}
    if config.engine.name == "ddp":  # under autocast, it would round otherwise than the other layouts do
        keys |= {"name": "fsdp", "shard_size": 1}
    if config.engine.keep_gathered is True:  # no gradient can wait for a later micro-batch's
        keys["keep_gathered"] = "weights"
    return config.model_copy(update={"engine": config.engine.model_copy(update=keys)})


def conditions_here(config: Config, kernels: Kernels, world: World) -> dict[str, str]:
    """Describe all else that the bits depend on. Every rank must call this, and gets the same answer."""
    if config.train.deterministic is not True:
        return {}
    own = {_DEVICE: _device_kind(world.device)}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            own[library] = metadata.version(library)
    own["kernels"] = ", ".join(f"{name}={value}" for name, value in asdict(kernels).items() if value) or "plain"
    if reason := config.why_not_same_bits:
        own[WHY_NOT] = reason
    everyone = world.all_gather(own)
    names = dict.fromkeys(name for each in everyone for name in each)
    return {name: _SEVERAL.join(sorted({each.get(name, "none") for each in everyone})) for name in names}


def what_differs_among_ranks(conditions: dict[str, str]) -> list[str]:
    return [f"{name}: {value}" for name, value in conditions.items() if name != WHY_NOT and _SEVERAL in value]


def changes(earlier: dict[str, str], now: dict[str, str]) -> dict[str, tuple[str, str]]:
    names = (name for name in earlier | now if name != WHY_NOT and earlier.get(name) != now.get(name))
    return {name: (earlier.get(name, "none"), now.get(name, "none")) for name in names}


def rechecks_for(config: Config, conditions: dict[str, str], nodes: list[str]) -> Rechecks | None:
    """Return None where no second rank could be expected to get the same bits."""
    share = _AUTO_RECHECK if config.resilience.recheck == "auto" else config.resilience.recheck
    if not config.same_bits or not share or len(nodes) < 2 or what_differs_among_ranks(conditions):
        return None
    return Rechecks(share, nodes)


def record_conditions(conditions: dict[str, str], step: int, run_dir: RunDir, recorder: Recorder) -> bool:
    """Store and announce what the steps after `step` run under. Return whether those before ran under others."""
    earlier = run_dir.state().conditions_of(step)
    run_dir.update_state(lambda state: state.going_on_under(Conditions(step, conditions)))
    if reason := conditions.get(WHY_NOT):
        log.warning("The bits will stay the same only on this layout, and no step can be audited: %s.", reason)
    elif differences := what_differs_among_ranks(conditions):
        log.warning("The bits will depend on which rank gets which examples, since ranks differ in %s.", differences[0])
    else:
        log.info("The bits will be the same on any number of ranks, on %s", conditions[_DEVICE])
    recorder.event("conditions", step=step, conditions=conditions)
    for name, (old, new) in changes(earlier, conditions).items() if earlier else ():
        log.warning("The %s changes from %s to %s, so the bits from here on may differ from a twin's.", name, old, new)
        recorder.event("change", step=step, key=name, old=old, new=new)
    return earlier != conditions


def _device_kind(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} with CUDA {torch.version.cuda}"
    name = platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}"
