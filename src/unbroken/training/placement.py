"""Puts a model on the ranks, and fills their shards."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from unbroken.checkpoint.read import Checkpoint
from unbroken.checkpoint.snapshots import HeldFiles, Snapshot
from unbroken.data.load.pack import Pack
from unbroken.distributed import World
from unbroken.engines import Engine, Frozen, Setup, start_engine, start_frozen
from unbroken.errors import UserError, some_of
from unbroken.models.build.meta_model import stored_buffers
from unbroken.models.build.start import StartingModel
from unbroken.models.scorer import Scorer
from unbroken.models.transforms import NO_KERNELS, Kernels, Recipe
from unbroken.shards import WEIGHT, Shard, TensorSource, fill, owners
from unbroken.storage import in_parallel

# Fills every rank's shards, with the reading or initialising divided among the ranks.


# Puts a block under the watchdog.
Watching = Callable[[], AbstractContextManager[None]]
# Fills the given shards. Every rank calls it, each with its own.
Loader = Callable[[list[Shard]], None]
# Of each tensor that a rank wants, the start and stop of its range.
Ranges = dict[str, tuple[int, int]]

_ELEMENTS_IN_A_ROUND = 1 << 25


class _Transfer(NamedTuple):
    holder: int
    receiver: int
    name: str
    kind: str
    start: int
    stop: int


def load(shards: list[Shard], placed: Frozen, loader: Loader, watching: Watching) -> None:
    """Load each tensor on one of the replicas that hold it, and broadcast it to the others."""
    owner = owners(shards, placed.replicas)
    loader([shard for shard in shards if owner[shard.name] == placed.replica])
    if placed.replicas == 1:
        return
    for shard in shards:
        if shard.values.numel():
            with watching():
                dist.broadcast(shard.values, group=placed.replica_group, group_src=owner[shard.name])


def read_ranges(source: TensorSource, world: World, threads: bool, shards: list[Shard]) -> None:
    """Have each rank read its own ranges, from a source that can produce a range by itself."""
    world.run_and_sync(lambda: in_parallel(lambda shard: fill([shard], source), shards, threads))


@torch.no_grad()
def make_and_scatter(source: TensorSource, world: World, watching: Watching, shards: list[Shard]) -> None:
    """Fill from a source that only makes whole tensors.

    In each round, every rank makes one and sends out its ranges.
    """
    wanted = world.all_gather({shard.name: (shard.offset, shard.stop) for shard in shards})
    sizes: dict[str, int] = {}
    for part in world.all_gather({shard.name: math.prod(shard.shape) for shard in shards}):
        sizes |= part
    names = sorted(sizes, key=lambda name: (-sizes[name], name))  # so that a round's tensors take equally long
    targets = {shard.name: shard.values for shard in shards}

    def one_round(made_by: dict[int, str]) -> None:
        outgoing = world.run_and_sync(partial(_make, source, made_by.get(world.rank), sizes, wanted))
        incoming = [targets.get(made_by.get(rank, ""), torch.empty(0)) for rank in range(world.size)]
        with watching():
            world.all_to_all(outgoing, incoming)

    for first in range(0, len(names), world.size):
        one_round(dict(enumerate(names[first : first + world.size])))


def _make(source: TensorSource, name: str | None, sizes: dict[str, int], wanted: list[Ranges]) -> list[torch.Tensor]:
    """Each rank's range of the named tensor."""
    if name is None:
        return [torch.empty(0) for _ in wanted]
    values = source.read(name, 0, sizes[name]).float()
    return [values[slice(*ranges.get(name, (0, 0)))] for ranges in wanted]


@torch.no_grad()
def receive_snapshot(snapshot: Snapshot, world: World, watching: Watching, shards: list[Shard]) -> None:
    """Fill from a snapshot, of which a rank can read only its own slots. It checks them, and sends out their ranges."""
    files = HeldFiles(snapshot)
    wanted = world.all_gather({shard.name: (shard.offset, shard.stop) for shard in shards})
    kinds: dict[str, list[str]] = {}
    for part in world.all_gather(_kinds_of(shards)):
        kinds |= part
    targets = {(shard.name, shard.kind): shard for shard in shards}

    def transfers(name: str) -> Iterator[_Transfer]:
        """Yield those that this rank has a part in, in the same order on every rank."""
        for file, start, stop in snapshot.manifest.tensors[name].ranges():
            holder = snapshot.places[file][0]
            for rank in range(world.size) if holder == world.rank else [world.rank]:
                low, high = wanted[rank].get(name, (0, 0))
                for kind in kinds[name] if max(low, start) < min(high, stop) else ():
                    yield _Transfer(holder, rank, name, kind, max(low, start), min(high, stop))

    def read(moves: list[_Transfer]) -> list[torch.Tensor]:
        outgoing: list[list[torch.Tensor]] = [[torch.empty(0)] for _ in range(world.size)]
        for move in moves:
            if move.holder == world.rank:
                values = files.read(move.name, move.start, move.stop, move.kind)
                if move.receiver == world.rank:
                    target(move).copy_(values)
                else:
                    outgoing[move.receiver].append(values)
        return [torch.cat(pieces) for pieces in outgoing]

    def target(move: _Transfer) -> torch.Tensor:
        shard = targets[move.name, move.kind]
        return shard.values[move.start - shard.offset : move.stop - shard.offset]

    most_kinds = max(map(len, kinds.values()))
    for names in _rounds(snapshot, min(world.size, len(snapshot.places)) * _ELEMENTS_IN_A_ROUND // most_kinds):
        moves = [move for name in names for move in transfers(name)]
        outgoing = world.run_and_sync(partial(read, moves))
        if world.size == 1:
            continue
        expected: list[list[torch.Tensor]] = [[] for _ in range(world.size)]
        for move in moves:
            if move.holder != world.rank:
                expected[move.holder].append(target(move))
        incoming = [torch.empty(sum(map(len, places))) for places in expected]
        with watching():
            world.all_to_all(outgoing, incoming)
        for places, received in zip(expected, incoming, strict=True):
            for place, values in zip(places, received.split(list(map(len, places))) if places else (), strict=True):
                place.copy_(values)


def _kinds_of(shards: list[Shard]) -> dict[str, list[str]]:
    kinds: dict[str, list[str]] = {}
    for shard in shards:
        kinds.setdefault(shard.name, []).append(shard.kind)
    return kinds


def _rounds(snapshot: Snapshot, elements: int) -> Iterator[list[str]]:
    """Divide the tensors into groups of about so many elements, which bounds the memory that is in transit."""
    names: list[str] = []
    total = 0
    for name, tensor in snapshot.manifest.tensors.items():
        names.append(name)
        total += math.prod(tensor.shape)
        if total >= elements:
            yield names
            names = []
            total = 0
    yield names


# The way onto the ranks: a meta model under an engine, then each rank's own ranges of the weights.


@dataclass(frozen=True)
class Placement:
    """The way that models are put on the ranks.

    `watching` puts an engine's start and the collectives of loading under the watchdog. A compiler tunes a graph's
    reductions for the first sizes that it sees. So where those must not depend on the batch that a rank happens to
    start on, every model first runs `first_pack`, in each way that has a graph of its own.
    """

    setup: Setup
    fast: bool
    kernels: Kernels = NO_KERNELS
    watching: Watching = nullcontext
    tile_tokens: int | None = None
    first_pack: Pack | None = None

    def policy(
        self, start: StartingModel, recomputed_blocks: int = 0, selective: bool = False, offloads: bool = False
    ) -> Engine:
        """The model to train, still without weights."""
        scorer = self._scorer(start, recomputed_blocks, selective, offloads)
        with self.watching():
            return start_engine(scorer, self.setup)

    def restore(
        self, engine: Engine, start: StartingModel, saved: Checkpoint | Snapshot | None, applied_steps: int
    ) -> None:
        """What trains comes from `saved` if there is one; all else always comes from the starting model."""
        world = self.setup.world
        starting = world.run_and_sync(start.weights)
        self._fill_frozen(engine, start, starting)
        shards = engine.shards()
        loader: Loader
        if isinstance(saved, Snapshot):
            loader = partial(receive_snapshot, saved, world, self.watching)
        elif saved:
            _check_shapes(saved, shards)
            loader = partial(read_ranges, saved, world, not saved.folder.is_local)
        else:
            shards = [shard for shard in shards if shard.kind == WEIGHT]
            loader = self._loader(start, starting)
        load(shards, engine, loader, self.watching)
        engine.loaded(applied_steps)

    def frozen(self, start: StartingModel, weights: TensorSource | None = None) -> Frozen:
        """A model that only scores, filled from `weights` or its own files, and never from the policy."""
        scorer = self._scorer(start)
        with self.watching():
            placed = start_frozen(scorer, self.setup)
        self._fill_frozen(placed, start, weights or self.setup.world.run_and_sync(start.weights))
        self._compile_without_gradients(placed)
        return placed

    def compile_policy(self, engine: Engine, trains_with_dropout: bool, switches_adapter_off: bool) -> None:
        if self.first_pack is None or engine.ordered is None:
            return
        engine.scorer.eval()
        self._compile_without_gradients(engine)
        if switches_adapter_off:
            from unbroken.models.lora.layers import adapter_layers, adapter_off  # peft takes seconds to import

            with adapter_off(list(adapter_layers(engine.scorer).values())):
                self._compile_without_gradients(engine)
        engine.scorer.train(trains_with_dropout)
        self._compile_without_gradients(engine)
        for details in (False, True):
            with self.watching():
                engine.ordered.backward(engine(self.first_pack, not details, details).values.sum(), adds=False)

    @torch.no_grad()
    def _compile_without_gradients(self, placed: Frozen) -> None:
        for details in (False, True) if self.first_pack else ():
            with self.watching():
                placed(self.first_pack, False, details)

    def _scorer(
        self, start: StartingModel, recomputed_blocks: int = 0, selective: bool = False, offloads: bool = False
    ) -> Scorer:
        with self.watching():
            parallel = self.setup.parallel
        recipe = Recipe(
            fast=self.fast,
            kernels=self.kernels,
            recomputed_blocks=recomputed_blocks,
            selective=selective,
            dtype=self.setup.dtype,
            parallel=parallel,
            tile_tokens=self.tile_tokens,
            offloads=offloads,
        )
        return Scorer(start.meta_model(), recipe)

    def _fill_frozen(self, placed: Frozen, start: StartingModel, source: TensorSource) -> None:
        def fill_buffers() -> None:
            for name, buffer in stored_buffers(placed.scorer.model).items():
                buffer.copy_(source.read(name, 0, buffer.numel()).view(buffer.shape))

        load(placed.frozen_shards(), placed, self._loader(start, source), self.watching)
        self.setup.world.run_and_sync(fill_buffers)

    def _loader(self, start: StartingModel, source: TensorSource) -> Loader:
        world = self.setup.world
        # Scattering goes through fp32, which cannot carry packed 4-bit weights.
        if start.config.init == "scratch" and world.size > 1 and not start.config.quantize:
            return partial(make_and_scatter, source, world, self.watching)
        return partial(read_ranges, source, world, False)


def _check_shapes(saved: Checkpoint, shards: list[Shard]) -> None:
    """Reading would fail as it does on damage, and a sound checkpoint would be set aside."""
    stored = {name: tuple(tensor.shape) for name, tensor in saved.manifest.tensors.items()}
    if others := sorted({shard.name for shard in shards if stored.get(shard.name) != tuple(shard.shape)}):
        raise UserError(
            f"{saved.folder} is sound, but is of another model than the config now builds: {some_of(others)} "
            "is missing or has another shape. Use the version of transformers that the run began with."
        )
