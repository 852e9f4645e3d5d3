"""`train`."""

import os
from typing import TYPE_CHECKING, Any

import click

import mmretrieval
from mmretrieval.cli import options
from mmretrieval.cli.output import print_json, print_table
from mmretrieval.errors import UserError

if TYPE_CHECKING:
    from mmretrieval.train.run import TrainReport
    from mmretrieval.train.validation import ZeroShot


def _switch(name: str, help: str) -> Any:
    """None unless it is given, so that the recipe's value stands."""
    return click.option(name, is_flag=True, default=None, help=help)


@click.command(epilog=f"A flag overrides the recipe. {options.SOURCE_HELP} Quote a glob or braces.")
@click.option(
    "--train-data", metavar="SOURCE", multiple=True, required=True, help="Pictures, triplets, or shards' URLs."
)
@click.option("--val-data", metavar="SOURCE", multiple=True, help="Default: a part of the training data.")
@click.option("--out", metavar="DIR", required=True, help="A new folder, or that of this same run, to resume it.")
@click.option("--config", metavar="RECIPE", help="A TOML file, or finetune (the default), triplet-products, ...")
@click.option("--model", metavar="NAME", help=f"{options.MODEL_HELP} Default: quality.")
@_switch("--from-scratch", "Take only the model's architecture, with random weights.")
@click.option("--batch-size", type=int, help="Pictures a step, in each process. Any size fits in memory.")
@click.option("--epochs", type=float, help="Passes over the training data.")
@click.option("--max-steps", type=int, help="Optimizer steps. Overrides --epochs.")
@click.option("--lr", type=float, help="The peak learning rate.")
@click.option("--wd", type=float, help="Weight decay.")
@click.option("--warmup", type=int, help="Warm-up steps. Default: a tenth of the run.")
@click.option("--loss", help="infonce, sigmoid or triplet.")
@click.option("--pairs", help="captions, labels, views, texts or verdicts. Default: by the loss and the data.")
@options.label_field
@click.option("--margin", type=float, help="Of the triplet loss. Default: 0.2.")
@click.option("--distance", help="squared, euclidean or cosine.")
@click.option("--miner", help="all, batch-hard, semi-hard or curriculum.")
@click.option("--per-identity", type=int, help="Pictures of each identity in a batch.")
@click.option("--projection", type=int, help="The width of a projection head, or 0 for none.")
@_switch("--lock-image", "Leave the picture tower as it is.")
@_switch("--lock-text", "Leave the text tower as it is.")
@click.option("--blend", type=float, help="The share of the weights' change to keep. Less forgets less.")
@click.option("--train-weights", metavar="3,1", help="With --train-data repeated: each source's share of a batch.")
@click.option("--zeroshot-data", metavar="SOURCE", help="Labelled pictures, to measure forgetting.")
@click.option("--zeroshot-labels-file", metavar="FILE", help="Their labels, one a line.")
@click.option("--zeroshot-templates-file", metavar="FILE", help="Their templates, one a line.")
@click.option("--val-every", type=int, help="Steps between validations. Default: what costs a tenth of the run.")
@click.option("--seed", type=int, help="Decides the order, the held-out part and any random weights.")
@click.option("--precision", help="auto, fp32, amp_bf16, or amp for float16.")
@click.option("--micro-batch", type=int, help="Pictures in the model at once. Default: what fits.")
@click.option("--workers", type=int, help="Processes that decode pictures. Default: one a core.")
@_switch("--fsdp", "Under torchrun, shard the model across the processes.")
@_switch("--compile/--no-compile", "Use torch.compile. Default: for a long run on CUDA.")
@_switch("--tensorboard", "Also write curves to DIR/tensorboard.")
@options.device
@options.as_json
def train(
    config: str | None,
    train_weights: str | None,
    zeroshot_data: str | None,
    zeroshot_labels_file: str | None,
    zeroshot_templates_file: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Tune a model on captions, labels, marks, or pictures alone.

    Writes DIR/model, DIR/metrics.jsonl and DIR/report.html. The same command again resumes. Faces must be aligned
    crops.
    """
    report = mmretrieval.train_model(
        recipe=config,
        train_weights=train_weights.split(",") if train_weights else None,
        zeroshot=_zeroshot(zeroshot_data, zeroshot_labels_file, zeroshot_templates_file),
        **settings,
    )
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, every process has the report.
        (print_json if as_json else _print_report)(report)


def _zeroshot(source: str | None, labels: str | None, templates: str | None) -> "ZeroShot | None":
    if not (source or labels or templates):
        return None
    if not (source and labels):
        raise UserError("Measuring forgetting needs both --zeroshot-data and --zeroshot-labels-file; give both.")
    from mmretrieval.data.text import read_lines

    return mmretrieval.ZeroShot(source, read_lines(labels), read_lines(templates) if templates else None)


def _print_report(report: "TrainReport") -> None:
    rows = ([name, f"{score:7.2%}", f"{report.after[name]:7.2%}"] for name, score in report.before.items())
    print_table(["", " before", "  after"], rows)
    if report.best_step:
        print(f"Saved the model of step {report.best_step:,} of {report.steps:,} in {report.model}.")
    else:
        print(f"No step beat the starting model, so {report.model} is a copy of it; try another --lr or more data.")
    if not report.answers_text:
        print("It compares pictures only, and refuses text.")
    print(f"The report is {report.report}.")


COMMANDS = (train,)
