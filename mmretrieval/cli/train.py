"""`train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import mmretrieval
from mmretrieval.cli.options import MODEL_HELP, AsJson, Device, chosen_templates
from mmretrieval.cli.output import print_json, print_table
from mmretrieval.errors import UserError

if TYPE_CHECKING:
    from mmretrieval.train.run import TrainReport
    from mmretrieval.train.validation import ZeroShot


def train(
    train_data: Annotated[
        list[str], Option(metavar="SOURCE", help="Captioned pictures, or shards' URLs; may be repeated.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, or that of this same run, to resume it.")],
    val_data: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="Default: a part of the training data.")
    ] = None,
    config: Annotated[
        str | None,
        Option(
            metavar="RECIPE",
            help="A TOML file, or finetune (the default), finetune-full, finetune-quick, lora, scratch, ...",
        ),
    ] = None,
    model: Annotated[str | None, Option(help=f"{MODEL_HELP} Default: quality.")] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Take only the model's architecture, with random weights.")
    ] = False,
    batch_size: Annotated[int | None, Option(help="Pictures a step, in each process. Any size fits in memory.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the training data.")] = None,
    max_steps: Annotated[int | None, Option(help="Optimizer steps. Overrides --epochs.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    wd: Annotated[float | None, Option(help="Weight decay.")] = None,
    warmup: Annotated[int | None, Option(help="Warm-up steps. Default: a tenth of the run.")] = None,
    loss: Annotated[str | None, Option(help="infonce or sigmoid.")] = None,
    lock_image: Annotated[bool, Option("--lock-image", help="Leave the picture tower as it is.")] = False,
    lock_text: Annotated[bool, Option("--lock-text", help="Leave the text tower as it is.")] = False,
    blend: Annotated[float | None, Option(help="The share of the weights' change to keep. Less forgets less.")] = None,
    train_weights: Annotated[str | None, Option(metavar="3,1", help="Each training source's share of a batch.")] = None,
    zeroshot_data: Annotated[
        str | None, Option(metavar="SOURCE", help="Labelled pictures, to measure forgetting.")
    ] = None,
    zeroshot_labels_file: Annotated[Path | None, Option(help="Their labels, one a line.")] = None,
    zeroshot_templates_file: Annotated[Path | None, Option(help="Their templates, one a line.")] = None,
    seed: Annotated[int | None, Option(help="Decides the order, the held-out part and any random weights.")] = None,
    precision: Annotated[str | None, Option(help="auto, fp32, amp_bf16, or amp for float16.")] = None,
    micro_batch: Annotated[int | None, Option(help="Pictures in the model at once. Default: what fits.")] = None,
    workers: Annotated[int | None, Option(help="Threads that decode pictures. Default: one a core.")] = None,
    fsdp: Annotated[bool, Option("--fsdp", help="Under torchrun, shard the model across the processes.")] = False,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile. It takes minutes to start.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write curves to DIR/tensorboard.")] = False,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Tune a model on captioned pictures. Writes DIR/model, DIR/metrics.jsonl and DIR/report.html."""
    switches = {
        "from_scratch": from_scratch,
        "lock_image": lock_image,
        "lock_text": lock_text,
        "fsdp": fsdp,
        "compile": compile,
        "tensorboard": tensorboard,
    }
    recipe = mmretrieval.load_recipe(
        config,
        model=model,
        batch_size=batch_size,
        epochs=epochs,
        max_steps=max_steps,
        lr=lr,
        wd=wd,
        warmup=warmup,
        loss=loss,
        blend=blend,
        train_weights=train_weights.split(",") if train_weights else None,
        seed=seed,
        precision=precision,
        micro_batch=micro_batch,
        workers=workers,
        **{name: True for name, given in switches.items() if given},
    )
    zeroshot = _zeroshot(zeroshot_data, zeroshot_labels_file, zeroshot_templates_file)
    report = mmretrieval.train_model(
        train_data, out, recipe=recipe, val_data=val_data, zeroshot=zeroshot, device=device
    )
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, every process has the report.
        (print_json if as_json else _print_report)(report)


def _zeroshot(source: str | None, labels: Path | None, templates: Path | None) -> "ZeroShot | None":
    if not (source or labels or templates):
        return None
    if not (source and labels):
        raise UserError(
            "Measuring forgetting needs both --zeroshot-data and --zeroshot-labels-file; give the other too."
        )
    from mmretrieval.data.text import read_lines
    from mmretrieval.train.validation import ZeroShot

    return ZeroShot(source, read_lines(labels), chosen_templates(None, templates))


def _print_report(report: "TrainReport") -> None:
    rows = ([name, f"{score:7.2%}", f"{report.after[name]:7.2%}"] for name, score in report.before.items())
    print_table(["", " before", "  after"], rows)
    if report.best_step:
        print(f"Saved the model of step {report.best_step:,} of {report.steps:,} in {report.model}.")
    else:
        print(f"No step beat the starting model, so {report.model} is a copy of it; try another --lr or more data.")
    print(f"The report is {report.report}.")
