"""Everything that decides how a model is trained, and the TOML files that hold it."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from mmretrieval.data.text import read_text
from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath, absolute

FREE_SETTINGS = {"micro_batch", "workers", "compile", "save_minutes", "tensorboard"}
"""These say how the work is done and not what is learned, so they may change when a run resumes."""

_PACKAGE = Path(__file__).parents[1]


class Recipe(BaseModel):
    """The defaults fine-tune a pretrained model. docs/training.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Where the run starts.
    model: str | None = None
    from_scratch: bool = False
    architecture: dict[str, Any] | None = None
    pretrained_towers: bool = False

    # Which weights move, and how much of their movement the saved model keeps.
    lock_image: bool = False
    lock_text: bool = False
    top_blocks: NonNegativeInt | Literal["all"] = 6
    lora_rank: NonNegativeInt = 0
    blend: Annotated[float, Field(gt=0, le=1)] = 0.6

    # What a step sees.
    batch_size: PositiveInt = 64
    captions: PositiveInt = 5
    train_weights: list[PositiveFloat] | None = None
    crop_scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    patch_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    seed: int = 0

    # How it learns.
    loss: Literal["infonce", "sigmoid"] = "infonce"
    epochs: PositiveFloat = 1.0
    max_steps: PositiveInt | None = None
    lr: Annotated[float, Field(ge=0)] = 2e-5
    wd: Annotated[float, Field(ge=0)] = 0.1
    warmup: NonNegativeInt | None = None
    grad_clip_norm: PositiveFloat = 1.0
    val_every: PositiveInt | None = None

    # How it runs.
    precision: Literal["auto", "fp32", "amp_bf16", "bf16", "amp", "fp16"] = "auto"
    fsdp: bool = False
    micro_batch: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    compile: bool = False
    save_minutes: Annotated[float, Field(ge=0)] = 10.0
    tensorboard: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.lock_image and self.lock_text:
            raise UserError("With both towers locked there is nothing to train; unlock one of them.")
        if (self.architecture or self.pretrained_towers) and not self.from_scratch:
            raise UserError("The keys architecture and pretrained_towers describe a new model; add --from-scratch.")
        return self


def load_recipe(config: StrPath | Recipe | None = None, **overrides: Any) -> Recipe:
    """A shipped recipe by name, or a TOML file, with the overrides that are not None laid over it.

    Keys that neither gives come from the recipe `finetune`, or with `from_scratch` from the recipe `scratch`.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if isinstance(config, Recipe):
        settings = config.model_dump(exclude_unset=True)
    else:
        settings = {} if config is None else _read(config)
    if "epochs" in overrides:
        settings.pop("max_steps", None)
    settings |= overrides
    if settings.get("from_scratch"):
        settings = _read("scratch") | settings
    try:
        return Recipe(**settings)
    except ValidationError as error:
        raise UserError(_explain(error)) from error


def shipped_recipes() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def _read(config: StrPath) -> dict[str, Any]:
    shipped = shipped_recipes()
    file = shipped.get(str(config), absolute(config))
    if not file.exists():
        raise UserError(f"There is no recipe or file called {config}; give a TOML file or one of {', '.join(shipped)}.")
    try:
        return tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"The recipe {file} is not TOML ({reason(error)}); write lines such as lr = 1e-5.") from error


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    key = str(first["loc"][0])
    if first["type"] != "extra_forbidden":
        return f"The recipe's {key} cannot be {first['input']!r}; {first['msg'].replace('Input', 'it', 1)}."
    if close := difflib.get_close_matches(key, Recipe.model_fields, n=1):
        return f"A recipe has no key {key!r}; did you mean {close[0]!r}?"
    return f"A recipe has no key {key!r}; the keys are {', '.join(Recipe.model_fields)}."
