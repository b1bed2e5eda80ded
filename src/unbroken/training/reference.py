"""The frozen model that DPO and KTO compare the policy with. There are three ways to get the same scores."""

from collections.abc import Callable

import torch

from unbroken.config import Config
from unbroken.data.batches import MicroBatch
from unbroken.engines import Engine, Frozen
from unbroken.errors import UserError
from unbroken.models.start import StartingModel
from unbroken.objectives import objective_class

# From a micro-batch and one of its views to the log-probability of each sequence.
Reference = Callable[[MicroBatch, str], torch.Tensor]


def reference_mode(config: Config, start: StartingModel, repeats: float) -> str | None:
    """Choose copy, adapter_off or precompute, or None without a reference. The run makes `repeats` passes."""
    if not objective_class(config.objective.name).uses_reference:
        return None
    mode = getattr(config.objective, "reference_mode", "auto")
    named = getattr(config.objective, "reference", None)
    can_switch_off = not named and start.adaptation is not None and start.adaptation.starts_as_base()
    if mode == "adapter_off" and not can_switch_off:
        raise UserError(
            "objective.reference_mode: adapter_off would not give the reference here. It needs a new LoRA adapter "
            "that trains nothing else (no modules_to_save, biases, DoRA or new tokens) "
            "and no objective.reference. Use auto."
        )
    if mode != "auto":
        return mode
    # Scores that are stored serve every epoch. KTO's mismatched pairs differ in each, so there little would be saved.
    if repeats >= 2 and getattr(config.objective, "loss", None) != "kto":
        return "precompute"
    if can_switch_off:
        return "adapter_off"
    return "copy"


@torch.no_grad()
def score_sequences(model: Frozen, batch: MicroBatch, view: str) -> torch.Tensor:
    pack = batch.packs[view]
    return pack.per_sequence(model(pack).logprobs)


def adapter_off_reference(engine: Engine) -> Reference:
    from unbroken.models.lora import adapter_layers, adapter_off  # peft takes seconds to import

    layers = list(adapter_layers(engine.scorer).values())

    def score(batch: MicroBatch, view: str) -> torch.Tensor:
        with adapter_off(layers):
            return score_sequences(engine, batch, view)

    return score


def no_reference(batch: MicroBatch, view: str) -> torch.Tensor:
    raise UserError("objective.name: this objective asks for reference scores, so it must set uses_reference = True.")
