"""A data shard's checksums: a CRC-32 for each block of its tokens, followed by one for each block of its index."""

import zlib

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 1 << 14
CHECKSUM = np.dtype("<u4")


class BlockChecksums:
    """Takes the checksums of a file as its bytes come."""

    def __init__(self) -> None:
        self._sums: list[int] = []
        self._rest = b""

    def add(self, data: bytes) -> None:
        data = self._rest + data
        whole = len(data) - len(data) % BLOCK_BYTES
        self._sums += of_blocks(data[:whole]).tolist()
        self._rest = data[whole:]

    def result(self) -> bytes:
        return np.array(self._sums, CHECKSUM).tobytes() + of_blocks(self._rest).tobytes()


def of_blocks(data: bytes) -> NDArray[np.uint32]:
    view = memoryview(data)
    return np.array([zlib.crc32(view[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)], CHECKSUM)


def blocks_in(size: int) -> int:
    return -(-size // BLOCK_BYTES)
