"""What the tests have worker processes do. It is apart from them because a worker cannot import torch."""

import ctypes
import os
import resource
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmretrieval.errors import UnreadableError


class Mixed(NamedTuple):
    pixels: np.ndarray
    tokens: np.ndarray
    note: str


def mixed(number):
    pixels = np.random.default_rng(number).integers(0, 256, (number % 5, 3, 3), dtype=np.uint8)
    return Mixed(pixels, np.arange(2 * number)[::2] if number % 2 else np.arange(number), f"number {number}")


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def obey(order):
    match order.split(" ", 1):
        case ["crash", _]:
            crash()
        case ["exit", _]:
            os._exit(1)
        case ["once", marker] if not Path(marker).exists():
            Path(marker).touch()
            crash()
        case ["refuse", _]:
            raise UnreadableError(order, "it is bad")
        case ["print", text]:
            print(text * 100_000, end="", flush=True)
            print(text, end="", file=sys.stderr, flush=True)
        case ["hang", marker]:
            Path(marker).touch()
            time.sleep(600)
    return order


def process_id(_):
    return os.getpid()


def load_or_crash(preprocess, at_least, sample):
    from mmretrieval.encode.pixels import _load

    return crash() if sample.path.endswith("03.jpg") else _load(preprocess, at_least, sample)
