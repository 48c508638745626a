"""The oracle's derivatives against finite differences, and the comparison against wrong values."""

import decimal

import numpy as np
import oracle
import pytest
from harness import (
    LOGIT_OPTIONS,
    OPTIONS,
    build_options,
    build_parameters,
    compute_reference,
    draw_labels,
    draw_normal,
    draw_projection,
    draw_stats_cotangents,
    draw_uniform,
    generate_pairwise_cases,
)

FACTORS = OPTIONS | {
    "label": [*OPTIONS["label"], "sparse"],
    "function": ["logits", "probabilities", "linear"],
}
SHAPE = (3, 4, 5)
PROJECTION = draw_projection(3, 4, hidden_size=2, class_count=5, dtype=np.float64)
TRANSFORM = dict(logit_scale=0.7, softcap=4.0, temperature=1.3, num_classes=4)
pytestmark = pytest.mark.unoptimized


def is_allowed(case):
    return case["function"] != "probabilities" or not any(case[name] for name in LOGIT_OPTIONS)


def assert_grads_match_finite_differences(arguments):
    stats_cotangents = arguments.get("stats_cotangents", {})

    def compute_objective(name, value):
        result = compute_reference(**arguments | {name: value})
        terms = [np.sum(g * result.stats[field]) for field, g in stats_cotangents.items()]
        return np.sum(arguments.get("cotangent", 1.0) * result.loss) + sum(terms)

    # Central differences have an error of about step**2 + eps / step.
    step = 1e-5
    for name, grad in compute_reference(**arguments).grads.items():
        value = np.asarray(arguments.get(name, 0.0))
        differences = [
            compute_objective(name, value + step * unit)
            - compute_objective(name, value - step * unit)
            for unit in np.eye(value.size).reshape(value.size, *value.shape)
        ]
        numeric = np.reshape(differences, value.shape) / (2 * step)
        np.testing.assert_allclose(grad, numeric, rtol=1e-7, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("case", build_parameters(generate_pairwise_cases(FACTORS, is_allowed)))
def test_cross_entropy_gradients(case):
    if case["function"] == "linear":
        arguments = build_options(case, SHAPE, dtype=np.float64) | PROJECTION
    else:
        use_softmax = case["function"] == "logits"
        logits = draw_normal(*SHAPE, dtype=np.float64)
        probabilities = draw_uniform(*SHAPE, low=0.1, high=1, dtype=np.float64)
        arguments = build_options(case, SHAPE, 1, dtype=np.float64)
        arguments |= dict(
            input=logits if use_softmax else probabilities, axis=1, use_softmax=use_softmax
        )
    assert_grads_match_finite_differences(arguments)


@pytest.mark.parametrize("label_shape", [(3, 4), (3, 4, 3)], ids=str)
def test_log_probs_gradients(label_shape):
    arguments = dict(
        function="compute_log_probs",
        label=draw_labels(*label_shape, class_count=4, ignored=0.4),
        mask=draw_labels(3, 4, class_count=4, seed=1),
        cotangent=draw_normal(*label_shape, seed=2),
        stats_cotangents=draw_stats_cotangents(3, 4, fields=["entropy", "logsumexp"]),
    )
    assert_grads_match_finite_differences(PROJECTION | TRANSFORM | arguments)


@pytest.mark.parametrize(
    "divergence, masked_model",
    [
        ("forward_kl", None),
        ("forward_kl", "teacher_"),
        ("reverse_kl", None),
        ("reverse_kl", ""),
        ("jsd", None),
        ("jsd", "teacher_"),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, dict(normalizer=3.0), dict(reduction="none", cotangent=draw_normal(3, 4))],
    ids=["mean", "normalizer", "none"],
)
def test_distillation_gradients(divergence, masked_model, options):
    arguments = PROJECTION | TRANSFORM | options
    arguments |= draw_projection(3, 4, hidden_size=3, class_count=5, seed=1, prefix="teacher_")
    if masked_model is not None:
        name = f"{masked_model}bias"
        arguments[name] = np.where(np.arange(5) == 3, -np.inf, arguments[name])
    arguments |= dict(
        divergence=divergence,
        beta=0.3,
        label=draw_labels(3, 4, class_count=3, ignored=0.3),
        label_weight=0.2,
        sample_weight=draw_uniform(3, 4, dtype=np.float64) * (np.arange(4) != 1),
        teacher_logit_scale=1.2,
        teacher_softcap=3.0,
    )
    assert_grads_match_finite_differences(arguments)


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize("distance", [1.0, 1e-7])
def test_divergence_matches_50_digit_arithmetic(divergence, distance):
    teacher = draw_normal(1, 6, dtype=np.float64)
    student = teacher + draw_normal(1, 6, seed=1, scale=distance, dtype=np.float64)

    def compute_softmax(logits):
        exps = np.array([decimal.Decimal(logit).exp() for logit in logits[0]])
        return exps / exps.sum()

    def compute_kl(p, q):
        return sum(a * (a / b).ln() for a, b in zip(p, q, strict=True))

    with decimal.localcontext(prec=50):
        p, q, beta = compute_softmax(teacher), compute_softmax(student), decimal.Decimal("0.25")
        m = beta * p + (1 - beta) * q
        expected = {
            "forward_kl": compute_kl(p, q),
            "reverse_kl": compute_kl(q, p),
            "jsd": beta * compute_kl(p, m) + (1 - beta) * compute_kl(q, m),
        }[divergence]
    result = oracle.compute_distillation_loss(
        student, np.eye(6), teacher, np.eye(6), divergence=divergence, beta=0.25
    )
    np.testing.assert_allclose(result.loss, float(expected), rtol=1e-14 / distance)


def test_statistics_of_known_probabilities():
    logits = np.log([[0.25, 0.5, 0.25], [0.5, 0.25, 0.25], [0.5, 0.25, 0.25]])
    stats = oracle.cross_entropy(logits, [2, 0, 0], sample_weight=[1.0, 2.0, 0.0]).stats
    np.testing.assert_allclose(stats["entropy"], np.log(2) * np.array([1.5, 1.5, 0]))
    np.testing.assert_allclose(stats["nll"], np.log([4, 2, 1]))
    np.testing.assert_array_equal(stats["prediction"], [1, 0, -1])
    np.testing.assert_array_equal(stats["label_rank"], [1, 0, 3])


def test_hessian_product_matches_the_closed_form():
    logits, tangent = (draw_normal(7, seed=seed, dtype=np.float64) for seed in range(2))
    p = np.exp(logits) / np.exp(logits).sum()
    products = oracle.compute_hessian_product(
        oracle.cross_entropy, dict(input=logits, label=2), dict(input=tangent)
    )
    np.testing.assert_allclose(products["input"], p * (tangent - p @ tangent), rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    "actual, expected",
    [
        ([1.0001], [1.0]),
        ([1e-20], [0.0]),
        ([np.nan], [1.0]),
        ([1.0], [np.nan]),
        ([np.inf], [1.0]),
        ([-np.inf], [np.inf]),
        ([np.inf, 2.0], [np.inf, 1.0]),
        ([[1.0]], [1.0]),
    ],
)
def test_comparison_rejects(actual, expected):
    with pytest.raises(AssertionError):
        oracle.assert_close(np.float32(actual), expected)
