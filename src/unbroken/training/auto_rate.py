"""Settles `optimizer.lr: auto` and its warm-up: at a run's first start by its kind, and afterwards as it was saved."""

import logging

from unbroken.config import Config
from unbroken.config.schema import OptimizerConfig
from unbroken.errors import UserError
from unbroken.objectives import objective_class

log = logging.getLogger(__name__)


WARMUP_RATIO = 0.05
# For full training, by the objective's kind. They are the defaults of TRL, and for masked models of the Trainer.
_FINE_TUNING = {"causal": 2e-5, "masked": 5e-5, "pairs": 1e-6, "unpaired": 1e-6, "texts": 2e-5}
# A reward model learns a new head, and has no reference to stay near. Published ones took from 2e-6 to 2e-5.
_FOR_PAIRS_UNDER_A_HEAD = 1e-5
# Larger models take less, by the root of their size. That gives about the rates of Tulu 3 at 8B and 70B.
_LARGEST_AT_THE_FULL_RATE = 4e9
# An adapter's factors start at zero and move a low-rank part only, so they need about ten times the rate.
_FOR_AN_ADAPTER = 10
# From scratch: GPT-3's rate at 125M parameters, which falls about by the cube root of the size up to 175B.
_FROM_SCRATCH = 6e-4
_FROM_SCRATCH_PARAMETERS = 125e6
_HIGHEST_FROM_SCRATCH = 1e-3
# Encoders normalise after the residual, and diverge at a decoder's rate. BERT took 1e-4.
_FOR_AN_ENCODER_FROM_SCRATCH = 0.2


def with_the_saved_rate(config: Config, saved: Config) -> Config:
    """Give a run that continues the rate and the warm-up that it had, wherever its config leaves them open."""
    optimizer = config.optimizer
    if optimizer.lr != "auto":
        return _settled(config, optimizer.lr, 0, 0.0)
    had = saved.optimizer
    return _settled(config, had.peak_lr, had.warmup_steps or 0, had.warmup_ratio or 0.0)


def with_a_rate(config: Config, parameters: int, is_an_encoder: bool = False) -> Config:
    """`parameters` are those that a token goes through, frozen or not."""
    if config.optimizer.lr != "auto":
        return _settled(config, config.optimizer.lr, 0, 0.0)
    _check_is_like_adam(config.optimizer)
    objective = objective_class(config.objective.name)
    kind = objective.kind
    model = config.model
    has_adapter = bool(model.lora or model.adapter)
    if model.init == "scratch" and not model.weights and not has_adapter:
        way = "from scratch"
        rate = min(_HIGHEST_FROM_SCRATCH, _FROM_SCRATCH * (_FROM_SCRATCH_PARAMETERS / parameters) ** (1 / 3))
        if kind == "masked" or is_an_encoder:
            rate *= _FOR_AN_ENCODER_FROM_SCRATCH
    else:
        way = "with an adapter" if has_adapter else "in full"
        rate = _FOR_PAIRS_UNDER_A_HEAD if objective.head and kind == "pairs" else _FINE_TUNING[kind]
        rate *= min(1.0, _LARGEST_AT_THE_FULL_RATE / parameters) ** 0.5
        if has_adapter:
            rate *= _FOR_AN_ADAPTER
    rate = float(f"{rate:.1e}")
    log.info("optimizer.lr: auto is %g, for %s training %s at this size", rate, config.objective.name, way)
    return _settled(config, rate, 0, WARMUP_RATIO)


def _check_is_like_adam(optimizer: OptimizerConfig) -> None:
    """Muon's update is scaled to AdamW's. The rate that another optimizer needs may be a thousand times as high."""
    if optimizer.name != "muon" and "adam" not in optimizer.name.rpartition(":")[2].lower():
        raise UserError(f"optimizer.lr: auto knows the rates of Adam and Muon, not of {optimizer.name}. Give a number.")


def _settled(config: Config, lr: float, warmup_steps: int, warmup_ratio: float) -> Config:
    """Return the config with this rate, and with this warm-up unless it has its own."""
    optimizer = config.optimizer
    if optimizer.warmup_steps is not None or optimizer.warmup_ratio is not None:
        warmup_steps = optimizer.warmup_steps or 0
        warmup_ratio = optimizer.warmup_ratio or 0.0
    values = {"lr": lr, "warmup_steps": warmup_steps, "warmup_ratio": warmup_ratio}
    return config.model_copy(update={"optimizer": optimizer.model_copy(update=values)})
