"""`embed` on Ray Data. Only shards' names pass through Ray: each worker reads and writes shared storage itself."""

import logging
import math
import platform
from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from mmretrieval.data.parallel import limit_cores, map_ahead
from mmretrieval.data.sample import Skips
from mmretrieval.data.shard_lists import add_skips
from mmretrieval.data.sources import Source, shard_names, source_parts
from mmretrieval.encode.export import EmbedReport
from mmretrieval.encode.model import Model
from mmretrieval.encode.parts import Job, Parts, part_key
from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath, absolute
from mmretrieval.models import DEFAULT_MODEL
from mmretrieval.models.names import find_checkpoint
from mmretrieval.progress import progress

log = logging.getLogger(__name__)

_SHARDS_AT_ONCE = 2
"""In each worker, so that one is decoded while the other is fetched, listed or written."""
_LOOKUPS_AT_ONCE = 16


def embed_on_ray(
    source: Source,
    out: StrPath,
    *,
    address: str = "local",
    workers: int | None = None,
    model: StrPath = DEFAULT_MODEL,
    device: str | None = None,
    exact: bool = False,
) -> EmbedReport:
    """`embed` for shards, with one part for each. The same call again takes up an unfinished job.

    `address` is `local` for a private Ray on this machine, `auto` for the cluster that it belongs to, or `host:port`.
    """
    if not find_spec("ray"):
        raise UserError('This needs Ray; install it with pip install "mmretrieval[ray]".')
    shards, checkpoint = _shards(source), find_checkpoint(model)
    parts = Parts.open(absolute(out), Job(checkpoint.fingerprint, exact))
    if (keys := parts.settled()) is None:
        keys = list(map_ahead(part_key, shards, _LOOKUPS_AT_ONCE))
        left = [{"shard": shard, "key": key} for shard, key in zip(shards, keys, strict=True) if not parts.has(key)]
        if len(left) < len(keys):
            log.info("Resuming: %s of the %s shards are done.", f"{len(keys) - len(left):,}", f"{len(keys):,}")
        if left:
            _require_all(_run(left, parts, checkpoint.name, address, device, workers), len(left))
    skips, done = Skips(), list(map_ahead(parts.read, keys, _LOOKUPS_AT_ONCE))
    for part in done:
        add_skips(part.skipped, skips)
    skips.finish(count := sum(part.count for part in done))
    parts.gather(keys, checkpoint.name, captioned=any(part.captioned for part in done))
    return EmbedReport(count, skips.reasons)


def _shards(source: Source) -> list[str]:
    shards = []
    for part in source_parts(source, urls=True):
        if not (names := shard_names(part)):
            raise UserError(f"Ray needs shards, and {part} is not only shards; write some with mmretrieval pack.")
        shards += names
    return list(dict.fromkeys(shards))


def _run(
    tasks: list[dict[str, str]], parts: Parts, model: str, address: str, device: str | None, workers: int | None
) -> Generator[dict[str, Any], None, None]:
    """Each task's outcome, as it is done."""
    import ray.data

    from mmretrieval.encode.ray_session import plan_crew, quiet_data_context, ray_session

    with ray_session(address), quiet_data_context():
        crew = plan_crew([node["Resources"] for node in ray.nodes() if node["Alive"]], device, workers)
        size = min(crew.workers, len(tasks))
        log.info("Workers: %s, each with %g cores and %g GPUs.", size, crew.cores, crew.gpus)
        outcomes = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map(
            _Embedder,
            fn_constructor_args=(parts, model, "cuda" if crew.gpus else "cpu", math.ceil(crew.cores)),
            compute=ray.data.ActorPoolStrategy(
                min_size=1,
                initial_size=size,
                max_size=size,
                max_tasks_in_flight_per_actor=_SHARDS_AT_ONCE,
                max_concurrent_calls_per_actor=_SHARDS_AT_ONCE,
                enable_true_multi_threading=True,
            ),
            num_cpus=crew.cores,
            num_gpus=crew.gpus,
        )
        try:
            yield from outcomes.iter_rows()
        except ray.exceptions.RayError as error:
            cause = reason(getattr(error, "cause", None) or error)
            raise UserError(f"Ray has given up ({cause}); the same command keeps the finished shards.") from error


def _require_all(outcomes: Generator[dict[str, Any], None, None], total: int) -> None:
    """A shard that cannot be read does not hold up the others, but the job is not done without it."""
    failures = []
    with closing(outcomes):
        for outcome in progress("Shards", outcomes, total=total, unit="shards"):
            if outcome["fatal"]:
                raise UserError(outcome["error"])
            if outcome["error"]:
                log.warning("%s", outcome["error"])
                failures.append(outcome)
    if failures:
        raise UserError(
            f"{len(failures):,} of the shards could not be embedded, such as {failures[0]['shard']}; "
            "mend them or leave them out, and the same command goes on from the finished ones."
        )


class _Embedder:
    """One worker. It returns what a user can put right, since Ray would wrap an exception in its own traceback."""

    def __init__(self, parts: Parts, model: str, device: str, cores: int) -> None:
        limit_cores(cores)
        self._parts, self._error = parts, ""
        try:
            self._model = _load(parts, model, device)
        except (UserError, OSError) as error:
            self._error = f"On the machine {platform.node()}: {error}"

    def __call__(self, task: dict[str, str]) -> dict[str, Any]:
        outcome = {"shard": task["shard"], "error": self._error, "fatal": bool(self._error)}
        if not self._error:
            try:
                self._parts.write(task["key"], task["shard"], self._model)
            except UserError as error:
                outcome["error"] = str(error)
        return outcome


def _load(parts: Parts, model: str, device: str) -> Model:
    if not parts.folder.is_dir():
        raise UserError(f"There is no {parts.out}; choose an output folder that all machines share.")
    checkpoint = find_checkpoint(model)
    if checkpoint.fingerprint != parts.job.fingerprint:
        raise UserError(f"The model {model} has other weights; name a model folder that all machines share.")
    loaded = Model.from_checkpoint(checkpoint, device=device, exact=parts.job.exact)
    loaded.warm_up()
    return loaded
