"""Calls with known results, shared by the tests of both loss functions."""

import jax.numpy as jnp
import numpy as np
from harness import draw_distributions, draw_normal, f32

inf, nan = np.inf, np.nan
X = f32([[2, 1, 0], [0, 1, 3]])
W = f32([1, 2, 4])
Y = np.int32([0, 2])
PADDED = np.int32([0, -100])
MASKED = f32([[-inf, 1, 0]])


def build_hard_call(input, label, **options):
    return dict(input=input, label=np.int32(label), **options)


def build_soft_call(input, label, **options):
    return dict(input=input, label=f32(label), soft_label=True, **options)


# Each entry is the arguments, the loss and, for some, gradients, all to six decimals.
EDGE_CASES = {
    "baseline": (build_hard_call(X, Y, reduction="none"), [0.407606, 0.169846], {}),
    "baseline_gradient": (
        build_hard_call(X[:1], [0]),
        0.407606,
        {"input": [[-0.334759, 0.244728, 0.090031]]},
    ),
    "ignored_rows_leave_the_denominator": (build_hard_call(X, PADDED), 0.407606, {}),
    "ignore_index_is_a_class": (build_hard_call(X, Y, ignore_index=0), 0.169846, {}),
    "ignore_index_above_the_classes": (
        build_hard_call(X, [0, 255], ignore_index=255, reduction="none"),
        [0.407606, 0],
        {},
    ),
    "all_rows_ignored": (build_hard_call(X, [-100, -100]), 0, {"input": 0}),
    "no_rows": (build_hard_call(X[:0], []), 0, {"input": 0}),
    "nan_in_padding": (build_hard_call(f32([X[0], [nan] * 3]), PADDED), 0.407606, {}),
    "masked_padding": (build_hard_call(f32([X[0], [-inf] * 3]), PADDED), 0.407606, {}),
    "smoothing_with_ignored_rows": (build_hard_call(X, PADDED, label_smoothing=0.1), 0.507606, {}),
    "weighted_mean": (build_hard_call(X, Y, weight=W), 0.217398, {}),
    "one_hot_equals_index": (build_soft_call(X, np.eye(3)[Y], weight=W), 0.217398, {}),
    "weights_with_smoothing": (build_hard_call(X, Y, weight=W, label_smoothing=0.1), 0.375554, {}),
    "weights_with_soft_labels": (
        build_soft_call(X, [[0.5, 0.5, 0], [0, 0.25, 0.75]], weight=W),
        0.741174,
        {},
    ),
    "row_weights": (build_hard_call(X, Y, sample_weight=f32([1, 3])), 0.229286, {}),
    "signed_row_weights": (
        build_hard_call(X, Y, sample_weight=f32([-1, -3]), reduction="sum"),
        -0.917144,
        {},
    ),
    "masked_class_soft_label": (build_soft_call(MASKED, [[0, 1, 0]]), 0.313262, {}),
    "masked_class_soft_cap": (build_hard_call(MASKED, [1], softcap=30.0), 0.313361, {}),
    "masked_class_smoothing": (build_hard_call(MASKED, [1], label_smoothing=0.1), inf, {}),
    "masked_label": (build_hard_call(MASKED, [0]), inf, {}),
    "smoothing_on_another_axis": (
        build_hard_call(X.T, Y, axis=0, label_smoothing=0.1, reduction="none"),
        [0.507606, 0.336513],
        {},
    ),
    "large_offset": (build_hard_call(f32([[1e8] * 3]), [0]), 1.098612, {}),
    "large_loss": (build_hard_call(f32([[0, 200]]), [0]), 200, {"input": [[-1, 1]]}),
    "low_precision": (build_hard_call(np.array([[34, 33, 32]], jnp.bfloat16), [0]), 0.407606, {}),
    "soft_labels_not_summing_to_one": (
        build_soft_call(X[:1], [[1, 1, 0]]),
        1.815212,
        {"input": [[0.330482, -0.510543, 0.180061]], "label": [[0.407606, 1.407606, 2.407606]]},
    ),
    "soft_labels_are_never_ignored": (
        build_soft_call(X, np.eye(3)[Y], ignore_index=0),
        0.288726,
        {},
    ),
    "probabilities_with_a_zero": (
        build_soft_call(f32([[0, 0.25, 0.75]]), [[0, 1, 0]], use_softmax=False),
        1.386294,
        {"input": [[0, -4, 0]]},
    ),
    "probabilities_with_a_zero_hard": (
        build_hard_call(f32([[0, 0.25, 0.75]]), [1], use_softmax=False),
        1.386294,
        {"input": [[0, -4, 0]]},
    ),
    "soft_cap": (build_hard_call(X[:1], [0], softcap=1.0), 0.787591, {}),
    "z_loss": (build_hard_call(X[:1], [0], z_loss=0.01), 0.465572, {}),
    "block_padding_is_not_a_class": (build_hard_call(f32([[-5] * 3]), [0]), 1.098612, {}),
    "one_class": (build_hard_call(X[:, :1], [0, 0]), 0, {"input": 0}),
}


INVALID_LABELS = {
    "too_large": build_hard_call(X, [0, 3]),
    "negative": build_hard_call(X, [0, -1]),
    "fraction": dict(input=X, label=f32([0, 0.5])),
    "nan": dict(input=X, label=f32([0, nan])),
    "would_wrap": build_hard_call(draw_normal(2, 128), [0, -100], ignore_index=-1),
    "would_wrap_to_ignore_index": dict(input=X, label=np.uint8([0, 156])),
    "weighted": build_hard_call(X, [0, 7], weight=W),
    "smoothed": build_hard_call(X, [0, 7], label_smoothing=0.1),
    "probabilities": build_hard_call(draw_distributions(2, 3), [0, 3], use_softmax=False),
}
