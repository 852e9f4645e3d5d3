"""`eval`."""

from typer import Typer

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import print_json, print_table
from mmretrieval.models.names import DEFAULT_MODEL

app = Typer(help="Measure a model on captioned or labelled pictures.", no_args_is_help=True)


@app.command()
def retrieval(
    sources: options.Sources,
    model: options.ModelName = DEFAULT_MODEL,
    device: options.Device = "auto",
    exact: options.Exact = False,
    as_json: options.AsJson = False,
) -> None:
    """Recall at 1, 5 and 10: text to picture (image_retrieval) and picture to text (text_retrieval)."""
    _print_scores(mmretrieval.evaluate_retrieval(sources, model=model, device=device, exact=exact), as_json)


@app.command()
def zeroshot(
    sources: options.Sources,
    labels: options.Labels = None,
    labels_file: options.LabelsFile = None,
    templates: options.Templates = None,
    templates_file: options.TemplatesFile = None,
    model: options.ModelName = DEFAULT_MODEL,
    device: options.Device = "auto",
    exact: options.Exact = False,
    as_json: options.AsJson = False,
) -> None:
    """Accuracy of classifying from prompts. The first label names class 0."""
    scores = mmretrieval.evaluate_zeroshot(
        sources,
        options.chosen_labels(labels, labels_file),
        templates=options.chosen_templates(templates, templates_file),
        model=model,
        device=device,
        exact=exact,
    )
    _print_scores(scores, as_json)


def _print_scores(scores: dict[str, float], as_json: bool) -> None:
    if as_json:
        return print_json(scores)
    return print_table(None, ([name, f"{score:7.2%}"] for name, score in scores.items()))
