"""`index`, `search` and `info`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mmretrieval
from mmretrieval.cli.options import MODEL_HELP, AsJson, Device, Exact, IndexFolder, IndexModel, Sources
from mmretrieval.cli.output import counted, print_json, print_table

_SKIPS_SHOWN = 20


def index(
    sources: Sources,
    folder: IndexFolder,
    model: Annotated[
        str | None, Option(help=f"{MODEL_HELP} Default: the index's own, or quality for a new one.")
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Remove vanished pictures even if they are most of a source.")
    ] = False,
    device: Device = "auto",
    exact: Exact = False,
    as_json: AsJson = False,
) -> None:
    """Build an index, or bring it up to date."""
    report = mmretrieval.update_index(sources, folder, model=model, device=device, exact=exact, prune=prune)
    if as_json:
        return print_json(report)
    changes = f"{report.embedded:,} embedded, {report.removed:,} removed, {len(report.skipped):,} skipped"
    return print(f"{folder} holds {counted(report.count, 'picture')}: {changes}.")


def search(
    folder: IndexFolder,
    text: Annotated[list[str] | None, Argument(metavar="[TEXT]", help="What to look for.", show_default=False)] = None,
    image: Annotated[Path | None, Option(metavar="FILE", help="Look for pictures like this one.")] = None,
    top: Annotated[int, Option(min=1, help="How many results.")] = 10,
    model: IndexModel = None,
    device: Device = "auto",
    exact: Exact = False,
    as_json: AsJson = False,
) -> None:
    """Find pictures by text, by picture, or by both."""
    with mmretrieval.Index.open(folder, model=model, device=device, exact=exact) as opened:
        hits = opened.search(" ".join(text or []), image=image, top=top)
    if as_json:
        return print_json(hits)
    rows = ([f"{hit.score:.3f}", hit.path, f"and {len(hit.copies)} identical" if hit.copies else ""] for hit in hits)
    return print_table(["score", "path", ""], rows)


def info(folder: IndexFolder, as_json: AsJson = False) -> None:
    """Describe an index."""
    with mmretrieval.Index.open(folder) as opened:
        facts = opened.info()
    if as_json:
        return print_json(facts)
    skipped = facts["skipped"]
    rows = [
        ["pictures", f"{facts['count']:,}"],
        ["model", f"{facts['model']} ({facts['dimension']} dimensions, fingerprint {facts['fingerprint'][:12]})"],
        ["size", f"{facts['size'] / 1e6:,.1f} MB"],
        ["search", f"{facts['kind']}, recall {facts['recall']:.2f}"],
        *(["source", source] for source in facts["sources"]),
        ["skipped", f"{len(skipped):,}" + (" (--json lists all)" if len(skipped) > _SKIPS_SHOWN else "")],
        *(["", f"{skip['path']}: {skip['reason']}"] for skip in skipped[:_SKIPS_SHOWN]),
    ]
    return print_table(None, rows)
