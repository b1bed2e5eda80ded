"""The frozen model that DPO and KTO compare the policy with, or its stored scores."""

import gc
import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from unbroken.config import Config
from unbroken.data.load.batches import Batches, Draw, MicroBatch, prefetched
from unbroken.data.load.pack import Pack, to_device
from unbroken.distributed import World
from unbroken.engines import Engine, Frozen
from unbroken.errors import Interrupted, StorageError, UserError
from unbroken.models.build.start import StartingModel
from unbroken.models.fast.divergence import Distribution
from unbroken.objectives import objective_class
from unbroken.resilience.notices import Notices
from unbroken.resilience.watchdog import FIRST_TIME_PATIENCE, Watchdog
from unbroken.storage import Location
from unbroken.training.schedule import spans

log = logging.getLogger(__name__)


# The frozen model that DPO and KTO compare the policy with. There are three ways to get the same scores.


# From a micro-batch and one of its views to the log-probability of each sequence.
Reference = Callable[[MicroBatch, str], torch.Tensor]


def reference_mode(config: Config, start: StartingModel, repeats: float) -> str | None:
    """Choose copy, adapter_off or precompute, or None without a reference. The run makes `repeats` passes."""
    objective = objective_class(config.objective.name)
    if objective.uses_teacher:
        return "copy"
    if not objective.uses_reference:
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
    # A deterministic run would have to score them one by one.
    if repeats >= 2 and not config.same_bits and getattr(config.objective, "loss", None) != "kto":
        return "precompute"
    if can_switch_off:
        return "adapter_off"
    return "copy"


@torch.no_grad()
def score_sequences(model: Frozen, batch: MicroBatch, view: str) -> torch.Tensor:
    pack = batch.packs[view]
    return pack.per_sequence(model(pack).logprobs)


@dataclass(frozen=True)
class FrozenCopy:
    """A `Reference` that is a second model, and so can be a teacher too."""

    model: Frozen

    def __call__(self, batch: MicroBatch, view: str) -> torch.Tensor:
        return score_sequences(self.model, batch, view)

    @torch.no_grad()
    def distribution(self, pack: Pack) -> Distribution:
        return cast(Distribution, self.model(pack, teaches=True))


def adapter_off_reference(engine: Engine) -> Reference:
    # peft takes seconds to import.
    from unbroken.models.lora.layers import adapter_layers, adapter_off

    layers = list(adapter_layers(engine.scorer).values())

    def score(batch: MicroBatch, view: str) -> torch.Tensor:
        with adapter_off(layers):
            return score_sequences(engine, batch, view)

    return score


def no_reference(batch: MicroBatch, view: str) -> torch.Tensor:
    raise UserError("objective.name: this objective asks for reference scores, so it must set uses_reference = True.")


# Reference scores computed before training and kept in the run directory, so that training holds one model.


SECONDS_BETWEEN_SAVES = 30.0
_DRAWS_PER_RANK = 16
_POSITIONS_AT_ONCE = 1 << 16
_KEYS = "keys"
_CHECKED = "sha256-"

# Under _KEYS, [examples] what was scored; under each view's name, [examples, sequences] its scores.
Columns = dict[str, NDArray[Any]]


def precompute(
    work: list[tuple[Batches, int, int]],
    batch_size: int,
    place_model: Callable[[], Frozen],
    views: tuple[str, ...] | None,
    folder: Location,
    world: World,
    notices: Notices,
    watchdog: Watchdog,
) -> Reference:
    """Score whatever no earlier attempt has, of some batches from one position to another.

    If that is nothing, no model is loaded.
    """
    tables = {batches.corpus.fingerprint: ScoreTable(folder / batches.corpus.fingerprint) for batches, _, _ in work}
    model = None
    for batches, start, stop in work:
        table = tables[batches.corpus.fingerprint]
        table.load(world)
        if missing := world.run_and_sync(partial(_missing, table, batches, start, stop, batch_size, notices.pending)):
            log.info("Computing the reference's scores for %d examples; %d are stored", len(missing), len(table))
            model = model or place_model()
            with watchdog.watching(FIRST_TIME_PATIENCE):
                _score(model, batches, missing, views, table, world, notices, watchdog.beat)
            table.load(world)
    if model:
        del model
        gc.collect()  # its modules and hooks refer to each other
        torch.cuda.empty_cache()
    return StoredScores(tables, world.device)


@dataclass(frozen=True)
class StoredScores:
    """A `Reference` that only looks up. `tables` is by the fingerprint of the data."""

    tables: dict[str, "ScoreTable"]
    device: torch.device

    def __call__(self, batch: MicroBatch, view: str) -> torch.Tensor:
        return to_device(torch.from_numpy(self.tables[batch.corpus].scores(batch.draws, view)).flatten(), self.device)


class ScoreTable:
    """One dataset's scores, in files that are each written whole, named by their checksum, and never changed."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._columns: Columns = {_KEYS: _keys([])}

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def keys(self) -> NDArray[np.int64]:
        return self._columns[_KEYS]

    def load(self, world: World) -> None:
        """Read the scores on every rank. Rank 0 first removes the files that are damaged, so that all agree."""
        parts: dict[str, Columns] = {}

        def read_rest(names: list[str]) -> None:
            for name in set(names) - parts.keys():
                if (part := _read(self._folder / name)) is None:
                    raise StorageError(f"{self._folder / name} reads differently on rank {world.rank}.")
                parts[name] = part

        world.run_and_sync(partial(read_rest, world.on_rank_zero(partial(self._read_or_remove, parts))))
        if parts:
            columns = _joined([parts[name] for name in sorted(parts)])
            order = np.argsort(columns[_KEYS], kind="stable")
            self._columns = {name: values[order] for name, values in columns.items()}

    def add(self, parts: list[Columns]) -> None:
        if parts:
            data = save(_joined(parts))
            (self._folder / _name_for(data)).write_bytes(data)

    def scores(self, draws: list[Draw], view: str) -> NDArray[np.float32]:
        wanted = _keys(draws)
        places = np.searchsorted(self.keys, wanted)
        if (places == len(self)).any() or (self.keys[places] != wanted).any():
            raise StorageError(f"{self._folder} has lost scores that it had. The next start computes them again.")
        return self._columns[view][places]

    def _read_or_remove(self, parts: dict[str, Columns]) -> list[str]:
        for file in self._folder.children():
            if not file.name.endswith(".safetensors"):
                continue
            if (part := _read(file)) is None:
                log.warning("%s is damaged, so its scores are computed again.", file)
                file.remove()
            else:
                parts[file.name] = part
        return list(parts)


def _read(file: Location) -> Columns | None:
    """Return a file's columns, or None if it is damaged. The first release gave its files no checksum."""
    data = file.read_bytes()
    if file.name.startswith(_CHECKED) and file.name != _name_for(data):
        return None
    try:
        return load(data)
    except SafetensorError:
        return None


def _name_for(data: bytes) -> str:
    return f"{_CHECKED}{hashlib.sha256(data).hexdigest()[:32]}.safetensors"


def _missing(
    table: ScoreTable, batches: Batches, start: int, stop: int, batch_size: int, interrupted: Callable[[], bool]
) -> list[Draw]:
    """The draws without stored scores, each once however many epochs it comes in."""
    found = [_keys(batches.stand_in() if batches.corpus.has_exclusions else [])]
    unseen = np.ones(len(batches.corpus), bool)
    if not batches.needs_previous:
        unseen[table.keys >> 32] = False
    # An example's partner depends on its batch. Without partners, many batches can be taken at once.
    for span in spans(start, stop, batch_size if batches.needs_previous else _POSITIONS_AT_ONCE, batches.skips):
        if interrupted():
            raise Interrupted
        if batches.needs_previous:
            found.append(_keys(batches.draws(*span)))
            continue
        if not unseen.any():
            break
        for kept in batches.skips.kept(*span):
            examples = batches.order.at(*kept)[0]
            found.append(examples[unseen[examples]] << 32)
            unseen[examples] = False
    keys = np.setdiff1d(np.concatenate(found), table.keys).tolist()
    return list(map(_draw_of, keys))


def _score(
    model: Frozen,
    batches: Batches,
    draws: list[Draw],
    views: tuple[str, ...] | None,
    table: ScoreTable,
    world: World,
    notices: Notices,
    beat: Callable[[], None],
) -> None:
    size = _DRAWS_PER_RANK * batches.ranks
    if batches.same_bits:  # what else is missing depends on the interruptions, and must not change a score's last bits
        batches = replace(batches, budget=replace(batches.budget, tokens=1))
    unsaved: list[Columns] = []
    saved_at = time.monotonic()
    was_warned = False
    starts = range(0, len(draws), size)
    for start, share in zip(starts, prefetched(lambda s: batches.share_of(draws[s : s + size]), starts), strict=True):
        for batch in share:
            on_device = batch.to(world.device)
            scores = {
                view: score_sequences(model, on_device, view).view(len(batch.draws), -1)
                for view in views or batch.packs
            }
            beat()
            if batch.is_counted:
                unsaved.append({_KEYS: _keys(batch.draws)} | {view: s.cpu().numpy() for view, s in scores.items()})
        save_due = start == starts[-1] or time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES
        if due := world.any(notice=notices.pending(), save=save_due, warning=notices.warned() and not was_warned):
            was_warned |= "warning" in due
            world.on_rank_zero(partial(table.add, [part for parts in world.collect(unsaved) for part in parts]))
            unsaved = []
            saved_at = time.monotonic()
            log.info("Reference scores: %d/%d", min(start + size, len(draws)), len(draws))
        if "notice" in due:
            raise Interrupted


def _keys(draws: Iterable[Draw]) -> NDArray[np.int64]:
    """An example and the one that it is mismatched with, as one number."""
    return np.fromiter(((d.example << 32) | (0 if d.previous is None else d.previous + 1) for d in draws), np.int64)


def _draw_of(key: int) -> Draw:
    """Undo `_keys` for one draw."""
    example, partner = divmod(key, 1 << 32)
    return Draw(example, None, partner - 1 if partner else None)


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
