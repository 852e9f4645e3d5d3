"""`index` and `info`."""

from typing import Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import counted, print_json, print_table

_SKIPS_SHOWN = 20


@click.command(epilog=f"{options.SOURCE_HELP} Here it may also be a folder that embed wrote.")
@options.source
@options.index
@click.option("--model", metavar="NAME", help=f"{options.MODEL_HELP} Default: the index's own, or else quality.")
@click.option("--prune", is_flag=True, help="Remove vanished pictures even if their source looks offline.")
@options.device
@options.exact
@options.as_json
def index(index: str, as_json: bool, **settings: Any) -> None:
    """Build an index, or bring it up to date."""
    report = mmretrieval.update_index(index=index, **settings)
    if as_json:
        return print_json(report)
    changes = f"{report.embedded:,} embedded, {report.removed:,} removed, {len(report.skipped):,} skipped"
    return print(f"{index} holds {counted(report.count, 'picture')}: {changes}.")


@click.command()
@options.index
@options.as_json
def info(index: str, as_json: bool) -> None:
    """Describe an index."""
    with mmretrieval.Index.open(index) as opened:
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


COMMANDS = (index, info)
