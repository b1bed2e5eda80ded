"""A run's layout, micro-batch size and ways to save memory: chosen once for its ranks, stored, and kept.

Dropout's masks and the order of additions depend on them, so only with the same ones is a resume bit-identical.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from pydantic import TypeAdapter

from unbroken.config import Config
from unbroken.config.schema import Tuning
from unbroken.data.fingerprint import fingerprint
from unbroken.distributed import World
from unbroken.errors import RankError, UserError
from unbroken.memory.model import MemoryModel
from unbroken.runs.run_dir import RunDir
from unbroken.storage import read_checksummed
from unbroken.training import out_of_memory
from unbroken.training.autotune import Autotuner, Settings
from unbroken.training.time_model import Workload

CHOSEN = "auto"
STEPPED_DOWN = "step_down"
_MEMORY_MODELS_ERROR = 0.15
_SHORTER_LENGTHS_TRIED = 20


class SteppedDown(RankError):
    """A rank ran out of memory, and has recorded leaner settings for the restart."""


@dataclass(frozen=True)
class StoredTuning:
    """`run_dir` is fenced on rank 0."""

    autotuner: Autotuner
    run_dir: RunDir

    @property
    def layout(self) -> str:
        """A fingerprint of what the choice depends on.

        It leaves out what was read from the network's adapters and the host, so that a spare node changes no bit.
        """
        autotuner = self.autotuner
        engine = autotuner.engine.model_dump(exclude={"name", "config"})
        size = autotuner.memory.size
        layout = fingerprint(
            self._layout_before_auto_sharding(), engine, autotuner.hardware.device, size.total, size.trained
        )
        return fingerprint(layout, "same bits") if autotuner.work.same_bits else layout

    def settings(self, step: int) -> tuple[Settings, int | None]:
        """Return the settings of the steps after `step`, and the step after which they change. Only rank 0 may ask.

        They change ahead of a fork or a replay whose original ran out of memory there.
        """
        report = read_checksummed(self.run_dir.out_of_memory)
        if report and report["leaner"]:  # only now is it known from which step the run goes on
            leaner = Tuning(**report["leaner"] | {"after_step": step})
            self.run_dir.update_state(lambda state: state.tuned(leaner))
        if report:
            self.run_dir.out_of_memory.remove()
        tunings = self.run_dir.state().tunings
        own = [each for each in tunings if each.layout == self.layout]
        if not own and (own := self._from_before_auto_sharding(tunings)):
            kept = [each for each in tunings if each.layout != self._layout_before_auto_sharding()]
            self.run_dir.update_state(lambda state: replace(state, tunings=[*kept, *own]))
        until = next((each.after_step for each in own if each.after_step > step), None)
        if begun := [each for each in own if each.after_step <= step]:
            return _settings_in(begun[-1]), until
        settings = self.autotuner.choose()
        first = Tuning(layout=self.layout, after_step=0, settings=asdict(settings))
        self.run_dir.update_state(lambda state: replace(state, tunings=[first, *state.tunings]))
        return settings, until

    @contextmanager
    def stepping_down(self, settings: Settings, world: World, attempt: str) -> Iterator[None]:
        """If the device runs out of memory in the block, leave leaner settings to the restart and raise `SteppedDown`.

        The error stays as it is if there are none, or if they cannot be stored.
        """
        try:
            yield
        except Exception as error:
            if not out_of_memory.is_on_device(error, world.device.type):
                raise
            leaner = self.autotuner.step_down(settings)
            if leaner is None:
                raise
            message = f"{out_of_memory.describe(error, world.rank)}. Stepping down to {self.describe(leaner)}."
            tuning = Tuning(layout=self.layout, after_step=0, settings=asdict(leaner), is_a_step_down=True)
            if not self.run_dir.report_out_of_memory(message, tuning):
                raise
            self.run_dir.events.record(attempt, STEPPED_DOWN, layout=self.layout, message=message, **asdict(leaner))
            raise SteppedDown(message) from error

    def _from_before_auto_sharding(self, tunings: list[Tuning]) -> list[Tuning]:
        """Return what a stored run chose on these ranks, under today's fingerprint."""
        engine = self.autotuner.engine
        if (
            engine.keep_gathered in (True, "weights")
            or engine.replicate_frozen is True
            or self.autotuner.work.same_bits
        ):
            return []
        memory = self.autotuner.memory  # which shards as such a run did: over all ranks, unless the config says
        placement = {"shard_size": memory.shard_size, "expert_parallel": memory.expert_parallel}
        return [
            each.model_copy(update={"layout": self.layout, "settings": asdict(_settings_in(each)) | placement})
            for each in tunings
            if each.layout == self._layout_before_auto_sharding()
        ]

    def describe(self, settings: Settings) -> str:
        return describe(settings, self.autotuner.memory)

    def _layout_before_auto_sharding(self) -> str:
        """The fingerprint under which stored runs have recorded choices that name no shard size."""
        autotuner = self.autotuner
        config = autotuner.train
        memory = autotuner.memory
        keys: list[object] = [config.micro_batch_tokens, config.activation_checkpointing]
        newer = [memory.context_parallel, memory.expert_parallel, config.tile_tokens, config.offload_activations]
        if newer != [1, 1, "auto", "auto"]:
            keys += newer
        shard_size = None if autotuner.engine.shard_size == "auto" else autotuner.engine.shard_size
        placement = [memory.engine, memory.ranks, shard_size, memory.width, memory.reference, memory.compiled]
        workload = {"longest": autotuner.workload.longest, "per_rank": autotuner.workload.per_rank}
        gpu_gib = round(autotuner.hardware.capacity / 2**30) if autotuner.hardware.is_gpu else None
        return fingerprint(keys, placement, memory.fast, workload, gpu_gib)


def check_length_fits(autotuner: Autotuner, config: Config, is_automatic: bool) -> None:
    """Refuse examples that no settings have the memory for, now and not at the step that first meets one.

    A length of the user's own gets the benefit of the memory model's error.
    """
    capacity = autotuner.hardware.capacity * (1 if is_automatic else 1 + _MEMORY_MODELS_ERROR)
    workload = autotuner.workload

    def needed(share: float) -> float:
        longest = max(1, round(workload.longest * share))
        memory = replace(autotuner.memory, longest=max(1, round(autotuner.memory.longest * share)))
        shorter = replace(
            autotuner, memory=memory, workload=Workload(workload.examples, longest, min(longest, workload.mean))
        )
        return shorter.least_bytes()

    if needed(1) <= capacity:
        return
    shares = (0.75**cuts for cuts in range(1, _SHORTER_LENGTHS_TRIED))
    if share := next((share for share in shares if needed(share) <= autotuner.hardware.capacity), None):
        raise UserError(
            f"data.max_length: an example of {config.data.length:,} tokens needs about {needed(1) / 2**30:,.1f} GiB "
            f"on a rank, by the memory model, and a rank has {autotuner.hardware.capacity / 2**30:,.1f}. Divide it "
            "among ranks with engine.context_parallel, take the longest rows out, or cut them with "
            f"data.max_length={int(config.data.length * share)}."
        )


def _settings_in(tuning: Tuning) -> Settings:
    return TypeAdapter(Settings).validate_python(tuning.settings)


def describe(settings: Settings, memory: MemoryModel) -> str:
    text = f"micro-batches of up to {settings.micro_batch_tokens:,} tokens"
    text += f", with {settings.recomputed_blocks} of {memory.size.blocks} blocks recomputed"
    if settings.long_tokens and settings.recomputed_blocks < memory.size.blocks:
        text += f", or all for an example over {settings.long_tokens:,} tokens"
    if settings.offloads:
        text += " from inputs in host memory"
    if settings.tile_tokens:
        text += f", and feed-forward layers in tiles of {settings.tile_tokens:,}"
    if memory.engine == "fsdp" and memory.ranks > 1:
        text += f"; {_placement(settings)}"
    return text


def _placement(settings: Settings) -> str:
    if settings.shard_size == 1:
        return "each rank holds the whole model"
    text = f"the model is sharded over {settings.shard_size} ranks"
    if settings.replicate_frozen:
        text += " but for its frozen weights"
    if settings.keep_gathered:
        text += ", gathered once a step"
    if settings.keep_gathered is True:
        text += " and reduced once"
    if settings.expert_parallel > 1:
        text += f", with its experts divided among {settings.expert_parallel}"
    return text
