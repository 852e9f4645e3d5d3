"""`eval`."""

from typing import Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import print_json, print_table

_CROPS = "Faces must be aligned crops: they are not looked for in a photo."
_int8 = click.option(
    "--int8", is_flag=True, help="Measure the fast CPU engine, which index and search use. --exact overrides it."
)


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


@evaluate.command(epilog=options.SOURCE_HELP)
@options.source
@options.label_field
@options.model
@options.device
@options.exact
@_int8
@options.as_json
def identity(as_json: bool, **settings: Any) -> None:
    """Precision, MAP@R and recall of finding pictures with the same label."""
    _print_scores(mmretrieval.evaluate_identity(**settings), as_json)


@evaluate.command(epilog=f"{_CROPS} {options.SOURCE_HELP}")
@options.source
@click.option("--pairs", metavar="FILE", required=True, help="A table with the columns first, second and same.")
@options.model
@options.device
@options.exact
@_int8
@options.as_json
def verification(as_json: bool, **settings: Any) -> None:
    """Accuracy of telling same from different, over ten folds of pairs.

    A pair names its pictures by sample key, file name or path. tar@far is the share of same pairs that are accepted
    at that rate of false accepts.
    """
    _print_scores(mmretrieval.evaluate_verification(**settings), as_json)


@click.command(epilog=_CROPS)
@click.argument("first")
@click.argument("second")
@options.model
@options.device
@options.exact
@options.as_json
def verify(as_json: bool, **settings: Any) -> None:
    """Say whether two pictures show the same person or product.

    The model must have been trained on labelled pictures, which stores a threshold with it.
    """
    found = mmretrieval.verify(**settings)
    if as_json:
        return print_json(found)
    return print(f"{'same' if found.same else 'different'} (score {found.score:.3f}, threshold {found.threshold:.3f})")


def _print_scores(scores: dict[str, float], as_json: bool) -> None:
    if as_json:
        return print_json(scores)
    return print_table(None, ([name, f"{score:7.2%}"] for name, score in scores.items()))


COMMANDS = (evaluate, verify)
