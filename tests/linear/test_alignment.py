"""The portable output layer with the padding that it gets on accelerators, run on any device."""

import jax
import pytest
from harness import (
    assert_matches_reference,
    draw_distributions,
    draw_labels,
    draw_projection,
    f32,
)
from jax.sharding import PartitionSpec as P
from mesh_harness import assert_sharded_matches, create_mesh

from jax_ce import _selection

pytestmark = pytest.mark.unoptimized

ROW_COUNT, CLASS_COUNT = 12, 22
PROJECTION = draw_projection(ROW_COUNT, hidden_size=3, class_count=CLASS_COUNT) | {"chunk_size": 5}
LABEL = draw_labels(ROW_COUNT, class_count=CLASS_COUNT - 2, ignored=0.2)
OPTIONS = dict(label_smoothing=0.1, temperature=f32(0.7), return_stats=True)


@pytest.fixture(autouse=True)
def _use_accelerator_tuning(monkeypatch):
    assert CLASS_COUNT % _selection._ACCELERATOR_TUNING.class_alignment
    monkeypatch.setattr(_selection, "_CPU_TUNING", _selection._ACCELERATOR_TUNING)
    yield
    jax.clear_caches()


def test_soft_labels():
    label = draw_distributions(ROW_COUNT, CLASS_COUNT)
    assert_matches_reference(label=label, soft_label=True, **PROJECTION, **OPTIONS)


def test_distillation():
    teacher = draw_projection(
        ROW_COUNT, hidden_size=5, class_count=CLASS_COUNT, seed=1, prefix="teacher_"
    )
    options = dict(label=LABEL, label_weight=0.25, divergence="reverse_kl")
    assert_matches_reference(**PROJECTION, **teacher, **options)


def test_each_shard_of_the_classes_is_padded():
    specs = dict(hidden=P("data"), label=P("data"), kernel=P(None, "model"), bias=P("model"))
    options = OPTIONS | dict(label=LABEL, num_classes=CLASS_COUNT - 2)
    assert_sharded_matches(create_mesh("explicit"), specs, **PROJECTION, **options)
