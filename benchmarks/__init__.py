"""Time and memory of jax_ce beside its peers and the hardware's floor: `python -m benchmarks`."""
