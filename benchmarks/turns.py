"""Times several calls in turn, so that they share the machine's drift."""

import statistics
import time


def in_turns(calls, number, rounds, wait=lambda: None):
    """The median seconds of each. `wait` returns when a device has caught up."""

    def seconds(call):
        call()  # another's threads may still be spinning
        wait()
        start = time.perf_counter()
        for _ in range(number):
            call()
        wait()
        return (time.perf_counter() - start) / number

    times = [list(map(seconds, calls.values())) for _ in range(rounds)]
    return dict(zip(calls, map(statistics.median, zip(*times))))
