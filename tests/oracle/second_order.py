"""Second derivatives of any function of the oracle."""

from .arrays import to_float64


def compute_hessian_product(function, arguments, direction, step=5e-4):
    """Returns the derivative of `function(**arguments).grads` along `direction`, by name.

    Richardson extrapolation of two central differences leaves an error of about
    `step**4 + eps / step`, which is 1e-12.
    """

    def compute_grads(distance):
        shifted = {
            name: to_float64(arguments[name]) + distance * to_float64(tangent)
            for name, tangent in direction.items()
        }
        return function(**arguments | shifted).grads

    def compute_difference(distance):
        upper, lower = compute_grads(distance), compute_grads(-distance)
        return {name: (upper[name] - lower[name]) / (2 * distance) for name in direction}

    coarse, fine = compute_difference(step), compute_difference(step / 2)
    return {name: (4 * fine[name] - coarse[name]) / 3 for name in direction}
