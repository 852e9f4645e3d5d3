"""`pack` and `embed`."""

from pathlib import Path
from typing import Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import counted, print_json
from mmretrieval.errors import UserError


@click.command(epilog=options.SOURCE_HELP)
@options.source
@options.out
@click.option("--shard-size", type=options.POSITIVE, default=1000, metavar="N", help="Samples in each shard.")
@click.option("--resize", type=options.POSITIVE, metavar="PIXELS", help="Shrink pictures' shorter side to this.")
@click.option("--val-fraction", default=0.0, help="The share of pictures to hold out in DIR/val, such as 0.1.")
@click.option("--seed", default=0, help="Decides the order, and which pictures are held out.")
@options.as_json
def pack(out: Path, as_json: bool, **settings: Any) -> None:
    """Write pictures, captions and labels as WebDataset shards."""
    report = mmretrieval.pack(out=out, **settings)
    if as_json:
        return print_json(report)
    held_out = f", and {report.val:,} for validation into {out / 'val'}" if report.val else ""
    return print(f"Packed {counted(report.train, 'picture')} into {out}{held_out}.")


@click.command(epilog=options.SOURCE_HELP)
@options.source
@options.out
@options.model
@options.device
@options.exact
@click.option("--ray", metavar="ADDRESS", help="Share shards out among Ray workers: local, auto, or HOST:PORT.")
@click.option("--workers", type=options.POSITIVE, metavar="N", help="With --ray. Default: what the cluster holds.")
@options.as_json
def embed(out: Path, ray: str | None, workers: int | None, as_json: bool, **settings: Any) -> None:
    """Write vectors in clip-retrieval's layout.

    With --ray, the same command again resumes.
    """
    if ray:
        report = mmretrieval.embed_on_ray(out=out, address=ray, workers=workers, **settings)
    elif workers:
        raise UserError("--workers counts Ray workers; add --ray local, or leave it out to use all cores.")
    else:
        report = mmretrieval.embed(out=out, **settings)
    if as_json:
        return print_json(report)
    return print(f"Wrote the vectors of {counted(report.count, 'picture')} to {out}.")


COMMANDS = (embed, pack)
