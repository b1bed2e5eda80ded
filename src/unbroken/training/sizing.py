"""A run's micro-batch size and ways to save memory: chosen once for a layout, recorded as events, and kept.

Dropout's masks depend on the micro-batch size, so they change with it.
"""

from dataclasses import asdict, dataclass, fields

from unbroken.data.fingerprint import fingerprint
from unbroken.errors import RankError
from unbroken.tracking.events import Events
from unbroken.training.auto_settings import Chooser, Settings

CHOSEN = "auto"
STEPPED_DOWN = "step_down"


class SteppedDown(RankError):
    """A rank ran out of memory, and has recorded leaner settings for the restart."""


@dataclass(frozen=True)
class Sizing:
    chooser: Chooser
    events: Events

    @property
    def layout(self) -> str:
        """A fingerprint of all that the choice depends on."""
        chooser = self.chooser
        config = chooser.config
        keys: list[object] = [config.micro_batch_tokens, config.activation_checkpointing]
        memory = chooser.memory
        placement = [memory.engine, memory.ranks, memory.shard_size, memory.width, memory.reference, memory.compiled]
        newer = [memory.context_parallel, memory.expert_parallel, config.tile_tokens, config.offload_activations]
        if newer != [1, 1, "auto", "auto"]:  # so that what was recorded without these keys stays found
            keys += newer
        gpu_gib = chooser.gpu_bytes and round(chooser.gpu_bytes / 2**30)
        return fingerprint(keys, placement, memory.fast, asdict(chooser.workload), gpu_gib)

    def settings(self) -> Settings:
        """Return what the run last used on this layout, or else a new choice."""
        if event := self.events.summary().settings.get(self.layout):
            return Settings(**{field.name: event[field.name] for field in fields(Settings) if field.name in event})
        return self.chooser.choose()

    def step_down(self, failed: Settings, attempt: str, cause: str) -> SteppedDown | None:
        """Record leaner settings and return the error to raise; None if there are none or they cannot be recorded."""
        leaner = self.chooser.step_down(failed)
        if leaner is None:
            return None
        message = f"{cause}. Stepping down to {self.describe(leaner)}."
        if not self.events.record(attempt, STEPPED_DOWN, layout=self.layout, message=message, **asdict(leaner)):
            return None
        return SteppedDown(message)

    def describe(self, settings: Settings) -> str:
        return describe(settings, self.chooser.memory.size.blocks)


def describe(settings: Settings, blocks: int) -> str:
    text = f"micro-batches of up to {settings.micro_batch_tokens:,} tokens"
    text += f", with {settings.recomputed_blocks} of {blocks} blocks recomputed"
    if settings.offloads:
        text += " from inputs in host memory"
    if settings.tile_tokens:
        text += f", and feed-forward layers in tiles of {settings.tile_tokens:,}"
    return text
