"""Reference scores computed before training and kept in the run directory, so that training holds one model."""

import gc
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load, save

from unbroken.data.batches import Batches, Draw, MicroBatch, prefetched
from unbroken.data.pack import to_device
from unbroken.distributed import World
from unbroken.engines import Frozen
from unbroken.errors import Interrupted
from unbroken.resilience.watchdog import FIRST_TIME_PATIENCE, Watchdog
from unbroken.storage import Location
from unbroken.training.reference import Reference, score_sequences

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30.0
_DRAWS_PER_RANK = 16
_KEYS = "keys"

# Under _KEYS, [examples] what was scored; under each view's name, [examples, sequences] its scores.
Columns = dict[str, NDArray[Any]]


def precompute(
    work: list[tuple[Batches, Iterator[tuple[int, int]]]],
    place_model: Callable[[], Frozen],
    views: tuple[str, ...] | None,
    folder: Location,
    world: World,
    interrupted: Callable[[], bool],
    watchdog: Watchdog,
) -> Reference:
    """Score whatever the given batches need that no earlier attempt has. If that is nothing, no model is loaded."""
    tables = {batches.corpus.fingerprint: ScoreTable(folder / batches.corpus.fingerprint) for batches, _ in work}
    model = None
    for batches, spans in work:
        table = tables[batches.corpus.fingerprint]
        draws = (draw for span in spans for draw in batches.draws(*span))
        if missing := world.each(partial(table.missing, draws)):
            log.info("Computing the reference's scores for %d examples; %d are stored", len(missing), len(table))
            model = model or place_model()
            with watchdog.watching(FIRST_TIME_PATIENCE):
                _score(model, batches, missing, views, table, world, interrupted, watchdog.beat)
    if model:
        del model
        gc.collect()  # its modules and hooks refer to each other
        torch.cuda.empty_cache()
    for table in tables.values():
        world.each(table.load)
    return StoredScores(tables, world.device)


@dataclass(frozen=True)
class StoredScores:
    """A `Reference` that only looks up. `tables` is by the fingerprint of the data."""

    tables: dict[str, "ScoreTable"]
    device: torch.device

    def __call__(self, batch: MicroBatch, view: str) -> torch.Tensor:
        return to_device(torch.from_numpy(self.tables[batch.corpus].scores(batch.draws, view)).flatten(), self.device)


class ScoreTable:
    """One dataset's scores, in files that are each written whole and never changed."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._columns: Columns = {_KEYS: _keys([])}

    def __len__(self) -> int:
        return len(self._columns[_KEYS])

    def load(self) -> None:
        if files := [file for file in self._folder.children() if file.name.endswith(".safetensors")]:
            columns = _joined([load(file.read_bytes()) for file in files])
            order = np.argsort(columns[_KEYS])
            self._columns = {name: values[order] for name, values in columns.items()}

    def missing(self, draws: Iterable[Draw]) -> list[Draw]:
        """The draws without stored scores, each once however many epochs it comes in."""
        self.load()
        keys = np.setdiff1d(_keys(draws), self._columns[_KEYS]).tolist()
        return [Draw(key >> 32, None, (key & 0xFFFFFFFF) - 1 if key & 0xFFFFFFFF else None) for key in keys]

    def add(self, parts: list[Columns]) -> None:
        if parts:
            (self._folder / f"{uuid.uuid4().hex}.safetensors").write_bytes(save(_joined(parts)))

    def scores(self, draws: list[Draw], view: str) -> NDArray[np.float32]:
        return self._columns[view][np.searchsorted(self._columns[_KEYS], _keys(draws))]


def _score(
    model: Frozen,
    batches: Batches,
    draws: list[Draw],
    views: tuple[str, ...] | None,
    table: ScoreTable,
    world: World,
    interrupted: Callable[[], bool],
    beat: Callable[[], None],
) -> None:
    size = _DRAWS_PER_RANK * world.size
    unsaved: list[Columns] = []
    saved_at = time.monotonic()
    starts = range(0, len(draws), size)
    for start, share in zip(starts, prefetched(lambda s: batches.share_of(draws[s : s + size]), starts), strict=True):
        for batch in share:
            on_device = batch.to(world.device)
            scores = {
                view: score_sequences(model, on_device, view).view(len(batch.draws), -1)
                for view in views or batch.packs
            }
            beat()
            if not batch.filler:
                unsaved.append({_KEYS: _keys(batch.draws)} | {view: s.cpu().numpy() for view, s in scores.items()})
        save_due = start == starts[-1] or time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES
        if due := world.any(notice=interrupted(), save=save_due):
            world.lead(partial(table.add, [part for parts in world.collect(unsaved) for part in parts]))
            unsaved = []
            saved_at = time.monotonic()
            log.info("Reference scores: %d/%d", min(start + size, len(draws)), len(draws))
        if "notice" in due:
            raise Interrupted


def _keys(draws: Iterable[Draw]) -> NDArray[np.int64]:
    """An example and the one that it is mismatched with, as one number."""
    return np.fromiter(((d.example << 32) | (0 if d.previous is None else d.previous + 1) for d in draws), np.int64)


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
