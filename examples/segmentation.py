"""Train a Haiku network to segment handwritten digits drawn over a photograph.

    python examples/segmentation.py [--quick]

Logits are (N, C, H, W), so the class axis is 1. The background fills most of each image and gets
a small class weight. The faint edge of a stroke belongs to no class and is ignored.

scikit-learn ships the data: E. Alpaydin and C. Kaynak's digits (UCI), and danielbuechele's
photograph china.jpg (CC BY 2.0).
"""

import argparse

import haiku as hk
import jax
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits, load_sample_image
from sklearn.model_selection import train_test_split

import jax_ce

IMAGE_SIZE = 20
BACKGROUND = 10  # Classes 0 to 9 are the digits.
IGNORE_INDEX = 255

criterion = jax_ce.CrossEntropyLoss(
    weight=np.float32([1] * 10 + [0.2]), ignore_index=IGNORE_INDEX, axis=1
)


@hk.without_apply_rng
@hk.transform
def network(images: Array) -> Array:
    init = hk.initializers.VarianceScaling(2.0)
    x = images
    for rate in (1, 1, 2, 2):  # Dilation extends the receptive field to a whole digit.
        x = jax.nn.relu(hk.Conv2D(32, 3, rate=rate, w_init=init, data_format="NCHW")(x))
    return hk.Conv2D(BACKGROUND + 1, 1, data_format="NCHW")(x)


def draw_scenes(
    rng: np.random.Generator,
    photo: np.ndarray,
    digits: np.ndarray,
    classes: np.ndarray,
    image_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns images (N, 3, H, W) of two digits on a crop of the photo, and labels (N, H, W)."""
    images = np.empty((image_count, 3, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    labels = np.full((image_count, IMAGE_SIZE, IMAGE_SIZE), BACKGROUND, np.uint8)
    for image, label in zip(images, labels, strict=True):
        top, left = rng.integers(np.subtract(photo.shape[1:], IMAGE_SIZE))
        image[:] = 0.5 * photo[:, top : top + IMAGE_SIZE, left : left + IMAGE_SIZE]
        for half in (0, IMAGE_SIZE // 2):
            i = rng.integers(len(digits))
            top, left = rng.integers(IMAGE_SIZE - 7), half + rng.integers(IMAGE_SIZE // 2 - 7)
            box = np.s_[..., top : top + 8, left : left + 8]
            image[box] += digits[i] * (1 - image[box])
            label[box][digits[i] > 0] = IGNORE_INDEX
            label[box][digits[i] >= 0.5] = classes[i]
    return 2 * images - 1, labels


def main(step_count: int) -> None:
    rng = np.random.default_rng(0)
    photo = load_sample_image("china.jpg").transpose(2, 0, 1) / 255
    data = load_digits()
    train_digits, test_digits, train_classes, test_classes = train_test_split(
        data.images / 16, data.target, random_state=0
    )
    test_images, test_labels = draw_scenes(rng, photo, test_digits, test_classes, 200)

    optimizer = optax.adam(
        optax.warmup_cosine_decay_schedule(0, 1e-2, step_count // 10, step_count)
    )
    key = jax.random.key(0, impl="rbg")  # Compiles faster on a CPU than the default generator.
    params = jax.jit(network.init)(key, test_images[:1])
    opt_state = optimizer.init(params)

    def compute_loss(params: optax.Params, images: Array, labels: Array) -> Array:
        return criterion(network.apply(params, images), labels)

    @jax.jit
    def train_step(
        params: optax.Params, opt_state: optax.OptState, images: Array, labels: Array
    ) -> tuple[optax.Params, optax.OptState, Array]:
        loss, grads = jax.value_and_grad(compute_loss)(params, images, labels)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    for step in range(1, step_count + 1):
        batch = draw_scenes(rng, photo, train_digits, train_classes, 16)
        params, opt_state, loss = train_step(params, opt_state, *batch)
        if step == 1 or step % (step_count // 10) == 0:
            print(f"step {step:4d}/{step_count}  loss {loss:.4f}", flush=True)

    is_labelled = test_labels != IGNORE_INDEX
    predicted = np.asarray(jax.jit(network.apply)(params, test_images)).argmax(axis=1)[is_labelled]
    expected = test_labels[is_labelled]
    iou = [
        np.sum((predicted == c) & (expected == c)) / np.sum((predicted == c) | (expected == c))
        for c in range(BACKGROUND + 1)
    ]
    digit_accuracy = np.mean((predicted == expected)[expected != BACKGROUND])
    print(f"held-out accuracy on digit pixels: {digit_accuracy:.3f}")
    print(f"held-out mean IoU: {np.mean(iou):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="train for 160 steps, not 1500")
    main(step_count=160 if parser.parse_args().quick else 1500)
