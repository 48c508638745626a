"""How a cluster shares a row. The interpreter has no clusters, so this checks the geometry."""

import numpy as np
import pytest

from jax_ce._rowwise.mosaic_gpu.program import THREAD_COUNT
from jax_ce._rowwise.mosaic_gpu.row_layout import RowLayout

VOCABULARIES = [256, 257, 1024, 1055, 32000, 50257, 100003, 151936, 262144]


@pytest.mark.parametrize("itemsizes", [[2], [4], [2, 2], [2, 4]], ids=str)
def test_parts_cover_the_row_and_bodies_are_aligned(itemsizes):
    rng = np.random.default_rng(0)
    for class_count in VOCABULARIES + np.exp(rng.uniform(5.6, 13, 60)).astype(int).tolist():
        layout, row = RowLayout.create(class_count, itemsizes, True), int(rng.integers(2**20))
        assert layout.body_size >= layout.tile_size >= THREAD_COUNT
        assert layout.body_size % layout.vector_size == 0
        max_edge_size, previous_stop = THREAD_COUNT * layout.has_edges, 0
        for block in range(layout.block_count):
            start, body_start, stop = map(int, layout.get_part(row, block))
            assert start == previous_stop, layout
            assert (row * class_count + body_start) * min(itemsizes) % 16 == 0, layout
            assert 0 <= body_start - start <= max_edge_size, layout
            assert 0 <= stop - body_start - layout.body_size <= max_edge_size, layout
            previous_stop = stop
        assert previous_stop == class_count
