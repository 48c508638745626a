"""The head across two local processes under `jax.distributed`. This file is also their program."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import harness
import jax
import numpy as np
import oracle
from jax.sharding import PartitionSpec as P

import jax_ce


def test_two_processes_agree_with_the_oracle():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    tests_directory = Path(__file__).parents[1]
    import_paths = [tests_directory, tests_directory.parent, environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, import_paths)))
    # A proxy would be asked for the coordinator's local address.
    environment = {k: v for k, v in environment.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(index)], env=environment)
        for index in range(2)
    ]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def run_worker(address, index):
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    hidden, kernel = harness.draw_normal(400, 16), harness.draw_normal(16, 90, seed=1)
    label = harness.draw_labels(400, class_count=90)
    label[:170] = -100  # The first process has few unmasked rows.
    expected = oracle.linear_cross_entropy(hidden, kernel, label)
    step = jax.value_and_grad(
        lambda *arrays: jax_ce.linear_cross_entropy(*arrays, chunk_size=64), argnums=1
    )

    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind, kind))):
            arrays = jax.device_put(
                (hidden, kernel, label), (P("data"), P(None, "model"), P("data"))
            )
            loss, gradient = jax.jit(step)(*arrays)
            eager_loss = jax_ce.cross_entropy(arrays[0] @ arrays[1], arrays[2])
        oracle.assert_close(np.asarray(loss), expected.loss)
        oracle.assert_close(np.asarray(eager_loss), expected.loss)
        oracle.assert_close(np.asarray(gradient), expected.grads["kernel"])


if __name__ == "__main__":
    run_worker(sys.argv[1], int(sys.argv[2]))
