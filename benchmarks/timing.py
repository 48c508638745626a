"""Times contenders against each other."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

Result = dict[str, Any]  # ms, spread, temp_mb, compile_s, loss, mismatch, error; all optional.
BURST_SECONDS = 0.01
MAX_BURST = 100


@dataclasses.dataclass(frozen=True)
class Runner:
    """A contender bound to its inputs. `wait` and `get_loss` take what `call` returns."""

    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    get_loss: Callable[[Any], float]
    measure_temp_mb: Callable[[], float] | None = None

    def measure_seconds(self, call_count: int = 1) -> float:
        """Time per call, when `call_count` of them are dispatched before waiting."""
        start = time.perf_counter()
        for _ in range(call_count - 1):
            self.call()
        self.wait(self.call())
        return (time.perf_counter() - start) / call_count


@contextlib.contextmanager
def record_failure(result: Result) -> Iterator[None]:
    """Stores an exception in `result`, so that the other contenders still run."""
    try:
        yield
    except Exception as error:
        result["error"] = f"{type(error).__name__}: {error}"[:1000]


def time_interleaved(
    runners: dict[str, Runner], results: dict[str, Result], seconds: float, asynchronous: bool
) -> None:
    """Writes each warmed-up runner's median time, and interquartile range over it, to `results`.

    Runners alternate, so that drift affects all equally, in groups of three samples, since the
    first call after a switch is slow. On an accelerator a sample is a burst of calls, which hides
    dispatch latency.
    """
    samples: dict[str, list[float]] = {name: [] for name in runners}
    bursts: dict[str, int] = {}
    deadline, round_count = time.perf_counter() + seconds, 0
    while round_count < (1 if asynchronous else 2) or time.perf_counter() < deadline:
        round_count += 1
        for name, runner in runners.items():
            # A runner whose single call exceeds `seconds` gets one group of samples.
            if "error" in results[name] or min(samples[name], default=0) > seconds:
                continue
            with record_failure(results[name]):
                if name not in bursts:
                    call_count = (
                        round(BURST_SECONDS / runner.measure_seconds()) if asynchronous else 1
                    )
                    bursts[name] = min(max(call_count, 1), MAX_BURST)
                samples[name] += [runner.measure_seconds(bursts[name]) for _ in range(3)]
    for name, times in samples.items():
        if "error" not in results[name]:
            low, median, high = statistics.quantiles(times, method="inclusive")
            results[name].update(ms=1e3 * median, spread=(high - low) / median)
