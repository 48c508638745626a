"""Records Paddle's losses and gradients in recorded.json, so that the tests need no Paddle.

    pip install paddlepaddle==3.3.1
    python tests/compatibility/paddle/record.py

Only calls on which jax_ce means to agree with Paddle are recorded; docs/migration.md lists the
others.
"""

import itertools
import json
from pathlib import Path

import numpy as np
import paddle

OUTPUT_DIRECTORY = Path(__file__).parent


def record(input, label, weight=None, **options):
    """One call, with the gradient of its loss's sum to the input."""
    x = paddle.to_tensor(input, stop_gradient=False)
    w = None if weight is None else paddle.to_tensor(weight)
    loss = paddle.nn.functional.cross_entropy(x, paddle.to_tensor(label), w, **options)
    loss.sum().backward()
    arrays = {"input": input, "label": label} | ({} if weight is None else {"weight": weight})
    return {
        "arrays": {name: array.tolist() for name, array in arrays.items()},
        "options": options,
        "loss": loss.numpy().tolist(),
        "grad": x.grad.numpy().tolist(),
    }


def calls():
    """Yields a name and the arguments of each call."""
    rng = np.random.default_rng(0)
    # Short decimals keep the file small.
    x, image = rng.normal(0, 2, (4, 3)).round(2), rng.normal(0, 2, (2, 3, 2)).round(2)
    hard, pixels = np.array([2, 0, 1, 2]), np.array([[0, 2], [1, 1]])
    soft = rng.multinomial(16, [1 / 3] * 3, size=4) / 16
    soft_pixels = soft.reshape(2, 2, 3).transpose(0, 2, 1).copy()
    probabilities = (rng.multinomial(13, [1 / 3] * 3, size=4) + 1) / 16
    forms = {
        "hard": (x, hard, {}),
        "column": (x, hard[:, None], {}),
        "sequence": (x.reshape(2, 2, 3), pixels, {}),
        "axis": (image, pixels, {"axis": 1}),
        "ignored": (x, np.array([2, -100, 1, -100]), {}),
        "ignored_class": (x, hard, {"ignore_index": 2}),
        "soft": (x, soft, {"soft_label": True}),
        "soft_axis": (image, soft_pixels, {"soft_label": True, "axis": 1}),
        "smoothed_hard": (x, hard, {"label_smoothing": 0.25}),
        "smoothed_soft": (x, soft, {"soft_label": True, "label_smoothing": 0.25}),
        "probabilities": (probabilities, hard, {"use_softmax": False}),
        "probabilities_soft": (probabilities, soft, {"use_softmax": False, "soft_label": True}),
    }
    for form, weighted, reduction in itertools.product(forms, (0, 1), ("mean", "sum", "none")):
        if (
            (form == "ignored" and reduction == "mean" and not weighted)  # Counts ignored rows.
            or (form == "soft_axis" and weighted)  # Raises, or gives a wrong value.
            or (form == "smoothed_hard" and reduction == "none")  # Adds an axis.
        ):
            continue
        input, label, options = forms[form]
        weight = np.array([0.5, 2.0, 1.25]) if weighted else None
        name = f"{form}{'-weight' * weighted}-{reduction}"
        yield name, (input, label, weight), options | {"reduction": reduction}


def printed_examples():
    """The random inputs of the three examples on Paddle's page, drawn in the page's order."""

    def draw():
        return paddle.uniform([4, 3], dtype="float64", min=0.1, max=1.0)

    paddle.seed(99999)
    arrays = {"hard_input": paddle.rand([100, 200], dtype="float64")}
    arrays["hard_label"] = paddle.randint(0, 200, shape=[100], dtype="int64")
    arrays["hard_weight"] = paddle.rand([200], dtype="float64")

    paddle.seed(99999)
    arrays["soft_input"], mass = draw(), draw()
    arrays["soft_label"] = mass / mass.sum(-1, keepdim=True)

    paddle.seed(99999)
    arrays["smoothed_input"] = draw()
    arrays["smoothed_label"] = paddle.randint(0, 3, shape=[4], dtype="int64")

    arrays = {name: tensor.numpy() for name, tensor in arrays.items()}
    # Halves the file, and moves the loss by less than the last digit that the page prints.
    arrays["hard_input"] = arrays["hard_input"].astype(np.float32)
    return arrays


def main():
    entries = {"paddle": paddle.__version__}
    entries |= {name: record(*arrays, **options) for name, arrays, options in calls()}
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    (OUTPUT_DIRECTORY / "recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(OUTPUT_DIRECTORY / "printed_examples.npz", **printed_examples())


if __name__ == "__main__":
    main()
