"""`index`, `info`, and the commands that look after an index."""

from typing import TYPE_CHECKING, Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import counted, print_json, print_table, printable

if TYPE_CHECKING:
    from mmretrieval.index.report import IndexReport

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
    _print_report(index, mmretrieval.update_index(index=index, **settings), as_json)


@click.command("change-model")
@options.index
@click.option("--model", metavar="NAME", required=True, help=options.MODEL_HELP)
@click.option("--prune", is_flag=True, help="Drop pictures that cannot be read any more, however many they are.")
@options.device
@options.exact
@options.as_json
def change_model(index: str, as_json: bool, **settings: Any) -> None:
    """Embed an index's pictures with another model.

    Searches use the old model until all are done. If it is interrupted, the same command carries on.
    """
    _print_report(index, mmretrieval.change_model(index, **settings), as_json)


@click.command()
@click.argument("old")
@click.argument("new")
@options.index
def relocate(index: str, old: str, new: str) -> None:
    """Tell an index that the folder OLD is now at NEW."""
    count = mmretrieval.relocate_index(index, old, new)
    print(f"{index} now finds {counted(count, 'picture')} in {printable(new)}.")


@click.command()
@options.index
def compact(index: str) -> None:
    """Erase the vectors of pictures that have left an index."""
    print(f"Erased {counted(mmretrieval.compact_index(index), 'unused vector')} from {index}.")


@click.command()
@options.index
@options.as_json
def info(index: str, as_json: bool) -> None:
    """Describe an index."""
    with mmretrieval.Index.open(index) as opened:
        facts = opened.info()
    if as_json:
        return print_json(facts)
    skipped, unused = facts["skipped"], facts["unused_vectors"]
    rows = [
        ["pictures", f"{facts['count']:,}"],
        ["model", f"{facts['model']} ({facts['dimension']} dimensions, fingerprint {facts['fingerprint'][:12]})"],
        ["size", f"{facts['size'] / 1e6:,.1f} MB" + (f", with {counted(unused, 'unused vector')}" if unused else "")],
        ["search", _how_searched(facts)],
        *(["source", source] for source in facts["sources"]),
        ["skipped", f"{len(skipped):,}" + (" (--json lists all)" if len(skipped) > _SKIPS_SHOWN else "")],
        *(["", f"{skip['path']}: {skip['reason']}"] for skip in skipped[:_SKIPS_SHOWN]),
    ]
    return print_table(None, rows)


def _how_searched(facts: dict[str, Any]) -> str:
    if facts["kind"] == "exact":
        return "exact, recall 1"
    recalls = {"text": facts["text_recall"], "pictures": facts["picture_recall"]}
    measured = " and ".join(f"{recall:.3f} for {kind}" for kind, recall in recalls.items() if recall is not None)
    return f"{facts['kind']}, recall@10 {measured}"


def _print_report(index: str, report: "IndexReport", as_json: bool) -> None:
    if as_json:
        return print_json(report)
    changes = f"{report.embedded:,} embedded, {report.removed:,} removed, {len(report.skipped):,} skipped"
    return print(f"{index} holds {counted(report.count, 'picture')}: {changes}.")


COMMANDS = (index, info, change_model, relocate, compact)
