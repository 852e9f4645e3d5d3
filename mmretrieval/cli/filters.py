"""The flags that narrow a command to some of an index's pictures."""

from collections.abc import Callable

import click

from mmretrieval.errors import UserError


def _fields(context: click.Context, option: click.Parameter, conditions: tuple[str, ...]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for condition in conditions:
        name, equals, value = (part.strip() for part in condition.partition("="))
        if not equals:
            raise UserError(f"--where {condition} names no value; write it as --where label=cat.")
        if fields.setdefault(name, value) != value:
            raise UserError(f"--where gives {name} two values; give one.")
    return fields


_OPTIONS = (
    click.option("--folder", metavar="DIR", help="Only pictures in this folder or shard."),
    click.option("--since", metavar="DATE", help="Only pictures taken from 2019, 2019-06 or 2019-06-30 on."),
    click.option("--until", metavar="DATE", help="Only pictures taken up to the end of that year, month or day."),
    click.option(
        "--where", metavar="FIELD=VALUE", multiple=True, callback=_fields, help="Only this label or metadata."
    ),
)


def filters(command: Callable[..., None]) -> Callable[..., None]:
    """Hands the command `folder`, `since`, `until` and `where`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
