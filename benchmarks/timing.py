"""Timing functions and whole processes, side by side."""

import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

# A child's peak memory starts from its parent's, so a small process in between starts the one that is measured.
_WATCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([seconds, peak / (1e6 if sys.platform == "darwin" else 976.6)]))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def process_cost(command: Sequence[object], cwd: Path | None = None) -> Cost:
    done = subprocess.run([sys.executable, "-c", _WATCHER, *map(str, command)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Cost(*json.loads(done.stdout))


@contextmanager
def running(command: list[object], cwd: Path | None = None) -> Iterator[tuple[psutil.Process, int]]:
    """A server, and the port that it prints."""
    server = psutil.Popen(list(map(str, command)), cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        port = next(int(found[1]) for line in server.stdout if (found := re.search(rb"127.0.0.1:(\d+)", line)))
        threading.Thread(target=server.stdout.read, daemon=True).start()  # A full pipe would stop it.
        yield server, port
    finally:
        server.terminate()
        server.wait()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(*measures: Callable[[], float], rounds: int) -> list[float]:
    """Takes the measures in turn, round after round, so that a slow spell of the machine hits them all."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def run_parts(benchmark: object, parts: Sequence[str]) -> None:
    """Calls the benchmark's methods of these names, which print the rows of one table."""
    print("| What | mmretrieval | Peer | Ratio |\n|---|---|---|---|")
    for part in parts:
        getattr(benchmark, part)()


def report(what: str, ours: float, peer: float, unit: str) -> None:
    """Prints a Markdown row. The ratio is above 1 where we do better."""
    ratio = ours / peer if unit.endswith("/s") else peer / ours
    print(f"| {what} | {ours:.4g} {unit} | {peer:.4g} {unit} | {ratio:.2f}× |", flush=True)
