"""Writes a checkpoint, from a copy in host memory."""

import json
import logging
import math
import resource
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from unbroken.checkpoint.format import (
    MANIFEST,
    Manifest,
    Receipt,
    RunState,
    ShardFile,
    StoredTensor,
    encode_manifest,
    piece_key,
)
from unbroken.distributed import World
from unbroken.gpus import GIB
from unbroken.shards import WEIGHT, Shard, owners
from unbroken.storage import Location, in_parallel
from unbroken.tensorfile import encode_header, raw_bytes

log = logging.getLogger(__name__)


# Whether the host has room for a buffer. Taking more than a control group allows is a kill, and not an error.


# What a buffer may take of the memory that is free at the start. The rest is for the data, the export, and on a CPU
# the activations.
MEMORY_SHARE = 0.5


def shortage(rank_bytes: int, node_bytes: int, share: float = 1.0, held_bytes: int = 0) -> str | None:
    """Say what is lacking if buffers would take over `share` of what is free.

    Args:
        rank_bytes: What this process would map.
        node_bytes: What all the ranks of its node would take.
        held_bytes: How much of that the node holds already.
    """
    over = "over" if share == 1 else f"over {share:.0%} of"
    free = free_bytes() + held_bytes
    if node_bytes > share * free:
        return f"{_size(node_bytes)} of memory, which is {over} the {_size(free)} that are free"
    addresses = free_address_space()
    if rank_bytes > share * addresses:
        return f"{_size(rank_bytes)} in one rank, which is {over} the {_size(addresses)} that `ulimit -v` leaves"
    return None


def first_shortage(world: World, node: str, own: str | None) -> str | None:
    """Give all ranks the same answer: the shortage of the first rank that has one, with the name of its node."""
    found = world.all_gather(own and f"on {node} they would need {own}")
    return next(filter(None, found), None)


def free_bytes(root: Path = Path("/")) -> int:
    """Return the host memory that this process can still take, under the limits of its control groups too."""
    free = [psutil.virtual_memory().available]
    for group, limit in _limits(root).items():
        with suppress(OSError):  # it keeps no statistics
            free.append(limit - _unreclaimable(group))
    return min(free)


def total_bytes(root: Path = Path("/")) -> int:
    """Return the host's memory, or as much of it as this process's control groups allow."""
    return min([psutil.virtual_memory().total, *_limits(root).values()])


def _limits(root: Path) -> dict[Path, int]:
    """Return the limit of each control group that this process is in, by its folder."""
    limits = {}
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        limit_file = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers)
        for group in (Path(path), *Path(path).parents) if limit_file else ():
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with suppress(OSError, ValueError):  # no such group in this container, or "max"
                limits[folder] = int((folder / str(limit_file)).read_text())
    return limits


def free_address_space() -> float:
    """Return what `ulimit -v` leaves this process. It counts from the peak, to which the next step may return."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    kibibytes = status.get("VmPeak", status["VmSize"]).split()[0]  # some sandboxes keep no peak
    return max(0, limit - 1024 * int(kibibytes))


def _unreclaimable(group: Path) -> int:
    sizes = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    names = ("anon", "shmem") if "anon" in sizes else ("total_rss", "total_shmem")
    return sum(int(sizes.get(name, 0)) for name in names)


def _size(count: float) -> str:
    return f"{count / GIB:,.2f} GiB"


# The host memory that a save writes from.


class Staging:
    """A host buffer that is given or allocated once. For shards on a GPU it is pinned, to copy at full speed."""

    def __init__(self, shards: list[Shard], given: torch.Tensor | None = None) -> None:
        self._given = given
        self.gpu = next((shard.values.device for shard in shards if shard.values.is_cuda), None)
        self._sizes = [shard.values.numel() for shard in shards]
        self._buffer: Future[torch.Tensor] | None = None
        self.pinning_seconds = 0.0

    def reserve(self) -> Future[torch.Tensor]:
        """Start allocating. Getting fresh pages takes many times longer than the copy, so call this ahead of time."""
        if self._buffer is None:
            # A thread of its own, because CUDA would raise a failed pinning again at that thread's next kernel.
            thread = ThreadPoolExecutor(1, thread_name_prefix="staging")
            self._buffer = thread.submit(self._allocate)
            thread.shutdown(wait=False)
        return self._buffer

    def copy(self, shards: list[Shard]) -> list[Shard]:
        """The same shards on the host, safe from the steps that follow."""
        copies = self.reserve().result().split(self._sizes) if shards else []
        staged = [
            replace(s, values=copy.copy_(s.values, non_blocking=True)) for s, copy in zip(shards, copies, strict=True)
        ]
        if self.gpu:
            torch.cuda.current_stream(self.gpu).synchronize()
        return staged

    def copy_past_the_queue(self, shards: list[Shard]) -> list[Shard]:
        with _past_the_queue(self.gpu):
            return self.copy(shards)

    def _allocate(self) -> torch.Tensor:
        buffer = torch.zeros(sum(self._sizes), dtype=torch.float32) if self._given is None else self._given
        if self.gpu:
            began = time.thread_time()
            with torch.cuda.device(self.gpu):
                self._pin(buffer)
            self.pinning_seconds = time.thread_time() - began
        return buffer

    def _pin(self, buffer: torch.Tensor) -> None:
        """Pin the buffer in place. torch's own pinned memory comes in powers of two, so it could take twice as much."""
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
            log.warning("Saves will stall for longer, because pinning host memory failed with CUDA error %d.", code)
            return
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False


class BounceBuffer:
    """A host buffer for one piece at a time, through which a save streams where its shards do not fit on the host."""

    def __init__(self, elements: int) -> None:
        self._buffer = torch.empty(elements, dtype=torch.float32)

    def contents(self, pieces: Iterable[torch.Tensor]) -> Iterator[memoryview]:
        """Yield the bytes of each piece, which last until the next is asked for."""
        for piece in pieces:
            with _past_the_queue(piece.device if piece.is_cuda else None):
                on_host = self._buffer[: piece.numel()].copy_(piece.detach())
            yield raw_bytes(on_host)


@contextmanager
def _past_the_queue(gpu: torch.device | None) -> Iterator[None]:
    """Copy on a stream of its own, since a collective that will never end may block the usual one."""
    if gpu is None:
        yield
        return
    with torch.cuda.device(gpu), torch.cuda.stream(torch.cuda.Stream(gpu)):
        yield


# Writes a checkpoint: each rank its own file and a receipt, then one rank the manifest. No step needs a collective.


# A piece is the unit of checksumming, and so the most that a reader fetches beyond what it needs.
PIECE_ELEMENTS = 1 << 22


def own_share(shards: list[Shard], replica: int, replicas: int) -> list[Shard]:
    """The shards that this replica writes."""
    owner = owners(shards, replicas)
    return [shard for shard in shards if owner[shard.name] == replica and shard.values.numel()]


class RankFile(NamedTuple):
    header: bytes
    receipt: Receipt


def rank_file(attempt: str, rank: int, shards: list[Shard], checksums: list[int], header_bytes: int = 0) -> RankFile:
    """Describe the file of these shards. Its name carries the attempt, so that two attempts' never mix."""
    header = _header(_pieces(shards), checksums, header_bytes)
    name = f"rank-{rank:05d}-{attempt}.safetensors"
    receipt = Receipt(
        file=ShardFile(name=name, header_bytes=len(header), header_crc32=zlib.crc32(header)),
        ranges={shard.name: (shard.offset, shard.values.numel()) for shard in shards if shard.kind == WEIGHT},
    )
    return RankFile(header, receipt)


def checksums_of(shards: list[Shard], on_threads: bool = True) -> list[int]:
    """Return the checksum of each piece of shards that are on the host."""
    return in_parallel(zlib.crc32, map(raw_bytes, _pieces(shards).values()), on_threads)


def longest_header(shards: list[Shard]) -> int:
    """Return the bytes that the header of these shards' file fits in, whatever their checksums."""
    pieces = _pieces(shards)
    return len(_header(pieces, [2**32 - 1] * len(pieces), 0))


def write_rank(
    folder: Location, attempt: str, rank: int, shards: list[Shard], bounce: BounceBuffer | None = None
) -> None:
    """Write a rank's file and its receipt. The shards must be on the host, unless they stream through `bounce`."""
    pieces = list(_pieces(shards).values())
    if bounce is None:
        header, receipt = rank_file(attempt, rank, shards, checksums_of(shards))
        (folder / receipt.file.name).write_parts([header, *map(raw_bytes, pieces)])
    else:
        # The pieces pass through twice, because the header holds their checksums and an upload cannot go back to it.
        header, receipt = rank_file(attempt, rank, shards, [zlib.crc32(each) for each in bounce.contents(pieces)])
        with (folder / receipt.file.name).writing(len(header) + sum(piece.nbytes for piece in pieces)) as file:
            file.write(header)
            for content in bounce.contents(pieces):
                file.write(content)
    _receipt(folder, attempt, rank).write_bytes(receipt.model_dump_json().encode())


def missing_receipts(folder: Location, attempt: str, ranks: int) -> list[int]:
    present = {file.name for file in folder.children()}
    return [rank for rank in range(ranks) if _receipt(folder, attempt, rank).name not in present]


def commit(
    folder: Location,
    attempt: str,
    ranks: int,
    shapes: dict[str, tuple[int, ...]],
    state: RunState,
    may_commit: Callable[[], None],
) -> Manifest:
    """Write the manifest, if the receipts show that every element of every tensor is stored exactly once."""
    may_commit()
    texts = in_parallel(lambda rank: _receipt(folder, attempt, rank).read_bytes(), range(ranks))
    manifest = manifest_of(state, shapes, [Receipt.model_validate_json(text) for text in texts])
    # Asked again just before it appears. A job that takes over from then on sweeps the unpublished file away.
    with (folder / MANIFEST).fenced(may_commit).writing() as file:
        file.write(encode_manifest(manifest))
    return manifest


def manifest_of(state: RunState, shapes: dict[str, tuple[int, ...]], receipts: list[Receipt]) -> Manifest:
    tensors = {name: _stored(name, shape, receipts) for name, shape in shapes.items()}
    return Manifest(**dict(state), files=[receipt.file for receipt in receipts], tensors=tensors)


def _pieces(shards: list[Shard]) -> dict[str, torch.Tensor]:
    return {
        piece_key(shard.kind, shard.name, shard.offset + start): shard.values[start : start + PIECE_ELEMENTS]
        for shard in shards
        for start in range(0, shard.values.numel(), PIECE_ELEMENTS)
    }


def _header(pieces: dict[str, torch.Tensor], checksums: list[int], size: int) -> bytes:
    return encode_header(pieces, {"crc32": json.dumps(checksums, separators=(",", ":"))}, size)


def _receipt(folder: Location, attempt: str, rank: int) -> Location:
    return folder / f"receipt-{rank:05d}-{attempt}.json"


def _stored(name: str, shape: tuple[int, ...], receipts: list[Receipt]) -> StoredTensor:
    """Join the ranks' ranges of one tensor into runs of equal ranges in consecutive files."""
    ranges = [(*receipt.ranges[name], file) for file, receipt in enumerate(receipts) if name in receipt.ranges]
    runs: list[tuple[int, int, int]] = []
    end = 0
    for offset, length, file in sorted(ranges):
        if offset != end:
            raise RuntimeError(f"The ranks' ranges of {name} leave a gap or overlap at element {end}.")
        end += length
        if runs and runs[-1][2] == length and runs[-1][0] + runs[-1][1] == file:
            runs[-1] = (runs[-1][0], runs[-1][1] + 1, length)
        else:
            runs.append((file, 1, length))
    if end != math.prod(shape):
        raise RuntimeError(f"The ranks hold {end} elements of {name}, whose shape is {shape}.")
    return StoredTensor(shape=shape, runs=runs)
