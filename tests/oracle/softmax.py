"""From logits to log-probabilities, logsumexp and entropy, and the backward pass of that map."""

import numpy as np

from .arrays import multiply_no_nan, pad_classes, sum_classes, to_float64


class Softmax:
    """The distribution of each row. Rows where `row_mask` is false may hold anything."""

    def __init__(
        self,
        logits,
        row_mask,
        *,
        logit_scale=None,
        softcap=None,
        temperature=None,
        num_classes=None,
        use_softmax=True,
    ):
        options = dict(logit_scale=logit_scale, softcap=softcap, temperature=temperature)
        self._options = {name: to_float64(v) for name, v in options.items() if v is not None}
        self._padded_count, self._use_softmax = logits.shape[-1], use_softmax

        self.logits = np.where(row_mask, logits[..., :num_classes], 1.0)
        self._scaled = z = self.logits * self._options.get("logit_scale", 1.0)
        if softcap is not None:
            cap = self._options["softcap"]
            z = np.where(np.isneginf(z), -np.inf, cap * np.tanh(z / cap))
        self._z = z = z / self._options.get("temperature", 1.0)

        if use_softmax:
            row_max = z.max(-1, keepdims=True)
            log_sum = np.log(sum_classes(np.exp(z - row_max)))
            self.log_probs, self.logsumexp = z - row_max - log_sum, row_max + log_sum
        else:
            self.log_probs, self.logsumexp = np.log(z), np.zeros_like(z[..., :1])
        self.probs = np.exp(self.log_probs)
        self.entropy = -sum_classes(multiply_no_nan(self.probs, self.log_probs))

    def compute_grads(self, d_log_probs, d_logsumexp=0.0, d_entropy=0.0):
        """Returns the `grads` and `sizes` of the logits, as "input", and of the options."""
        if not self._use_softmax:
            d_z = multiply_no_nan(d_log_probs, 1 / self._z)
            return self.compute_transform_grads(
                d_z - multiply_no_nan(d_entropy, self.log_probs + 1)
            )
        d_z = d_log_probs + self.probs * (d_logsumexp - sum_classes(d_log_probs))
        d_z -= d_entropy * multiply_no_nan(self.probs, self.log_probs + self.entropy)
        return self.compute_transform_grads(d_z)

    def compute_transform_grads(self, d_z):
        """Like `compute_grads`, from the gradient of the transformed logits."""
        scale = self._options.get("logit_scale", 1.0)
        temperature = self._options.get("temperature", 1.0)
        is_unmasked = ~np.isneginf(self.logits)
        grads, sizes = {}, {}

        def add_option(name, terms, magnitudes):
            if name in self._options:
                grads[name] = terms[is_unmasked].sum()
                sizes[name] = np.abs(magnitudes[is_unmasked]).sum()

        d_scaled = d_capped = d_z / temperature
        add_option("temperature", -d_capped * self._z, d_capped * self._z)
        if "softcap" in self._options:
            ratio = self._scaled / self._options["softcap"]
            tanh, slope = np.tanh(ratio), 1 / np.cosh(ratio) ** 2
            d_scaled = d_capped * slope
            # The derivative is itself a difference of two terms, each of at most |tanh|.
            add_option("softcap", d_capped * (tanh - ratio * slope), d_capped * tanh)
        add_option("logit_scale", d_scaled * self.logits, d_scaled * self.logits)
        grads["input"] = pad_classes(d_scaled * scale, self._padded_count)
        return grads, sizes
