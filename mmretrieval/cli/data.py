"""`pack` and `embed`."""

from typing import Annotated

from typer import Option

import mmretrieval
from mmretrieval.cli.options import AsJson, Device, Exact, ModelName, OutFolder, Sources
from mmretrieval.cli.output import counted, print_json
from mmretrieval.models.names import DEFAULT_MODEL


def pack(
    sources: Sources,
    out: OutFolder,
    shard_size: Annotated[int, Option(min=1, help="Samples in each shard.")] = 1000,
    resize: Annotated[
        int | None, Option(min=1, help="Shrink pictures until the shorter side has this many pixels.")
    ] = None,
    val_fraction: Annotated[float, Option(help="The share of pictures to hold out in DIR/val, such as 0.1.")] = 0.0,
    seed: Annotated[int, Option(help="Decides the order, and which pictures are held out.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Write pictures, with their captions and labels, as WebDataset shards."""
    report = mmretrieval.pack(sources, out, shard_size=shard_size, resize=resize, val_fraction=val_fraction, seed=seed)
    if as_json:
        return print_json(report)
    held_out = f", and {report.val:,} for validation into {out / 'val'}" if report.val else ""
    return print(f"Packed {counted(report.train, 'picture')} into {out}{held_out}.")


def embed(
    sources: Sources,
    out: OutFolder,
    model: ModelName = DEFAULT_MODEL,
    device: Device = "auto",
    exact: Exact = False,
    as_json: AsJson = False,
) -> None:
    """Write the vectors of pictures and captions in clip-retrieval's layout."""
    report = mmretrieval.embed(sources, out, model=model, device=device, exact=exact)
    if as_json:
        return print_json(report)
    return print(f"Wrote the vectors of {counted(report.count, 'picture')} to {out}.")
