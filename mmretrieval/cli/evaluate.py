"""`eval`."""

from typing import Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import print_json, print_table

_int8 = click.option("--int8", is_flag=True, help="Measure the fast CPU engine, which index and search use.")


@click.group("eval")
def evaluate() -> None:
    """Measure a model on captioned or labelled pictures."""


@evaluate.command(epilog=options.SOURCE_HELP)
@options.source
@options.model
@options.device
@options.exact
@_int8
@options.as_json
def retrieval(as_json: bool, **settings: Any) -> None:
    """Recall at 1, 5 and 10 on captioned pictures.

    image_retrieval is from text to picture, and text_retrieval from picture to text.
    """
    _print_scores(mmretrieval.evaluate_retrieval(**settings), as_json)


@evaluate.command(epilog=options.SOURCE_HELP)
@options.source
@options.prompts
@options.model
@options.device
@options.exact
@_int8
@options.as_json
def zeroshot(as_json: bool, **settings: Any) -> None:
    """Accuracy of classifying labelled pictures from prompts.

    A picture's label is one of the given labels, or a position among them, from 0.
    """
    _print_scores(mmretrieval.evaluate_zeroshot(**settings), as_json)


def _print_scores(scores: dict[str, float], as_json: bool) -> None:
    if as_json:
        return print_json(scores)
    return print_table(None, ([name, f"{score:7.2%}"] for name, score in scores.items()))


COMMANDS = (evaluate,)
