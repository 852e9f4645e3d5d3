"""Joining a Ray cluster or starting a private one, and sharing its cores and GPUs out among workers."""

import logging
import math
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import ray
import ray.data

from mmretrieval.data.parallel import core_count
from mmretrieval.errors import UserError, reason

LOCAL = "local"

_CORES_A_WORKER = 4
"""Listing a shard and tokenizing its captions take one interpreter about as long as decoding takes four cores."""
_MOST_WORKERS_A_GPU = 4


class Crew(NamedTuple):
    """How many workers there are, and what each reserves."""

    workers: int
    cores: float
    gpus: float


@contextmanager
def ray_session(address: str) -> Iterator[None]:
    """A caller's own connection to Ray is used as it is, and left open."""
    if ray.is_initialized():
        yield
        return
    # Ray's core reports an error for every worker that Ray Data starts, which is none.
    with patch.dict(os.environ, {"RAY_BACKEND_LOG_LEVEL": "fatal", **os.environ}), ExitStack() as stack:
        if address == LOCAL:
            stack.enter_context(_private_settings())
        stack.callback(ray.shutdown)
        _connect(address, {"num_cpus": core_count(), "include_dashboard": False} if address == LOCAL else {})
        yield


def _connect(address: str, options: dict[str, Any]) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError) as error:
        raise UserError(
            f"Cannot reach a Ray cluster at {address} ({reason(error)}); start one, or use --ray local."
        ) from error


@contextmanager
def _private_settings() -> Iterator[None]:
    """For a Ray that listens only on loopback, wants a token that no other user has, and contacts nothing."""
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this is what keeps Ray to loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }
    with (
        patch.dict(os.environ, settings),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, this server asks cloud metadata addresses where it runs.
        patch("ray._private.node.Node.start_api_server", lambda node, **_: setattr(node, "_webui_url", None)),
        _token_read_anew(),
    ):
        yield


@contextmanager
def _token_read_anew() -> Iterator[None]:
    """Ray would keep the first token that it reads for all later sessions of this process."""
    forget = ray._raylet.AuthenticationTokenLoader.instance().reset_cache
    forget()
    try:
        yield
    finally:
        forget()


@contextmanager
def quiet_data_context() -> Iterator[None]:
    """Ray Data's plans, bars and advice about its object store say nothing about a job that stores nothing there."""
    with (
        patch.object(ray.data.DataContext.get_current(), "enable_progress_bars", False),
        patch.object(logging.getLogger("ray.data"), "handlers", [logging.NullHandler()]),
    ):
        yield


def plan_crew(machines: Sequence[Mapping[str, float]], device: str | None, workers: int | None) -> Crew:
    """Equal workers that fill machines with these Ray resources. If any has a GPU, only those are used."""
    if device not in (None, "auto", "cpu", "cuda"):
        raise UserError(f"Ray chooses each worker's device, so it cannot be {device}; use cpu or cuda.")
    usable = [machine for machine in machines if machine.get("CPU")]
    with_gpus = [machine for machine in usable if machine.get("GPU") and device != "cpu"]
    if not usable or (device == "cuda" and not with_gpus):
        raise UserError(f"No machine of the Ray cluster offers {'a GPU' if usable else 'a core'}; add one first.")
    if with_gpus:
        gpus = int(sum(machine["GPU"] for machine in with_gpus))
        cores = min(machine["CPU"] / machine["GPU"] for machine in with_gpus)
        usual = min(_MOST_WORKERS_A_GPU, max(1, int(cores // _CORES_A_WORKER)))
        each = math.ceil(workers / gpus) if workers else usual
        return Crew(workers or each * gpus, _share(cores, each), _share(1, each))
    smallest = min(machine["CPU"] for machine in usable)
    each = math.ceil(workers / len(usable)) if workers else max(1, int(smallest // _CORES_A_WORKER))
    cores = _share(smallest, each)
    return Crew(workers or int(sum(machine["CPU"] // cores for machine in usable)), cores, 0)


def _share(amount: float, among: int) -> float:
    """Ray reserves whole numbers, or fractions below one."""
    return amount // among or math.floor(1000 * amount / among) / 1000
