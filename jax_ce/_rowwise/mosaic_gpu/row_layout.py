"""How the thread blocks of a cluster share a row.

Each block has a contiguous part of the row, and accesses no logit outside it. A part may start at
an address where wide accesses are illegal, so it has three pieces::

    | head | body: aligned tiles, 16 bytes per thread | tail |

The head and the tail are accessed one value per thread, through the part's first and last 128
classes. If the body is not a whole number of tiles, its last tile is moved back to end with it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_ce._rowwise.mosaic_gpu.program import THREAD_COUNT

MIN_COLUMN_COUNT = 2 * THREAD_COUNT  # Leaves room for a body of one tile.
_VECTOR_BYTES = 16
_ALIGNMENT = 32  # In elements: whole 32-byte sectors of memory, for any dtype.
MAX_BLOCK_COUNT = 8  # The largest portable cluster.
# Small blocks let several share an SM, so that one loads while the others compute.
PREFERRED_CACHE_BYTES = 32 * 1024
MAX_CACHE_BYTES = 64 * 1024  # What does not fit is read again.


class Part(NamedTuple):
    """The class indices that delimit one block's part of one row."""

    start: Any
    body_start: Any
    stop: Any


@dataclasses.dataclass(frozen=True)
class RowLayout:
    column_count: int
    block_count: int
    has_edges: bool  # Whether parts have a head and a tail.
    body_size: int
    vector_size: int  # Values per thread in a tile.
    cache_size: int  # The body's first classes, which stay in shared memory for the gradient.

    @classmethod
    def create(cls, column_count: int, itemsizes: Sequence[int], needs_cache: bool) -> Self:
        """`itemsizes` are those of the logits and of any soft labels."""
        part_count = pl.cdiv(column_count * sum(itemsizes), PREFERRED_CACHE_BYTES)
        block_count = min(pl.next_power_of_2(part_count), MAX_BLOCK_COUNT) if needs_cache else 1
        has_edges = column_count * min(itemsizes) % (block_count * _VECTOR_BYTES) != 0
        body_size = column_count // block_count
        if has_edges:
            body_size = (body_size - _ALIGNMENT + 1) // _ALIGNMENT * _ALIGNMENT
        vector_size = _VECTOR_BYTES // max(itemsizes)
        while THREAD_COUNT * vector_size > body_size:
            vector_size //= 2
        tile_size = THREAD_COUNT * vector_size
        cache_size = min(body_size, MAX_CACHE_BYTES // sum(itemsizes)) // tile_size * tile_size
        return cls(
            column_count, block_count, has_edges, body_size, vector_size, cache_size * needs_cache
        )

    @property
    def tile_size(self) -> int:
        return THREAD_COUNT * self.vector_size

    def get_part(self, row: Any, block: Any) -> Part:
        part_size = self.column_count // self.block_count
        start = block * part_size
        stop = jnp.where(block == self.block_count - 1, self.column_count, start + part_size)
        if not self.has_edges:
            return Part(start, start, stop)
        # The part's flat index modulo the alignment, without overflow.
        misalignment = (row & (_ALIGNMENT - 1)) * (self.column_count % _ALIGNMENT) + start
        return Part(start, start + ((0 - misalignment) & (_ALIGNMENT - 1)), stop)
