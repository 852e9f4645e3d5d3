"""Everything that decides how a model is trained, and the TOML files that hold it."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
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

TRIPLET_SETTINGS = {"distance", "margin", "final_margin", "margins", "soft_margin", "miner"}

_FOR_PRETRAINED = {"top_blocks", "lora_rank", "blend", "lr", "pool_patches", "image_size"}
"""A recipe for tuning would leave random weights frozen, or as good as frozen, or change their architecture."""
_BASES = {"labels": "triplet", "views": "simclr", "texts": "text-matching", "verdicts": "triplet-marks"}
"""For each kind of pairs but captions, the recipe that supplies the keys that another leaves out."""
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
    projection: NonNegativeInt = 0
    shrinkage: PositiveFloat = 0.3
    keep_text: bool = True
    pool_patches: bool = False
    image_size: NonNegativeInt = 0

    # What a step sees.
    pairs: Literal["captions", "labels", "views", "texts", "verdicts"] | None = None
    label_field: str | None = None
    batch_size: PositiveInt = 64
    per_identity: Annotated[int, Field(ge=2)] = 4
    mine_epochs: NonNegativeFloat = 0.0
    twins: Annotated[float, Field(ge=0, le=1)] = 0.0
    captions: PositiveInt = 5
    train_weights: list[PositiveFloat] | None = None
    crop_scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    flip: bool = False
    jitter: Annotated[float, Field(ge=0, lt=1)] = 0.0
    patch_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    seed: int = 0

    # What it minimises.
    loss: Literal["infonce", "sigmoid", "triplet"] = "infonce"
    temperature: PositiveFloat | None = None
    queue_size: NonNegativeInt = 0
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.99
    distance: Literal["squared", "euclidean", "cosine"] = "squared"
    margin: PositiveFloat = 0.2
    final_margin: PositiveFloat | None = None
    margins: dict[str, PositiveFloat] = {}
    category_field: str = "category"
    soft_margin: bool = False
    miner: Literal["all", "batch-hard", "semi-hard", "curriculum"] = "semi-hard"
    class_weight: NonNegativeFloat = 0.0
    class_warmup: NonNegativeInt = 0

    # How it learns.
    epochs: PositiveFloat = 1.0
    max_steps: PositiveInt | None = None
    lr: NonNegativeFloat = 2e-5
    wd: NonNegativeFloat = 0.1
    warmup: NonNegativeInt | None = None
    grad_clip_norm: PositiveFloat = 1.0
    val_every: PositiveInt | None = None

    # How it runs.
    precision: Literal["auto", "fp32", "amp_bf16", "bf16", "amp", "fp16"] = "auto"
    fsdp: bool = False
    micro_batch: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    compile: bool | None = None
    save_minutes: NonNegativeFloat = 10.0
    tensorboard: bool = False

    @property
    def frozen_towers(self) -> tuple[bool, bool]:
        """The picture tower and the text tower: each is frozen if it is locked, or if the pairs do not use it."""
        return self.lock_image or self.pairs == "texts", self.lock_text or self.pairs in ("labels", "views")

    @property
    def learns_temperature(self) -> bool:
        """The model's own is that of pictures against captions, and classifying depends on it."""
        return self.pairs in (None, "captions") and self.loss != "triplet" and self.temperature is None

    @property
    def gives_up_text(self) -> bool:
        """A new model that is shown only pictures never had it."""
        return not self.keep_text or (self.from_scratch and self.pairs in ("labels", "views"))

    @property
    def reshapes(self) -> bool:
        """Whether it asks for a change of the picture tower's shape."""
        return bool(self.pool_patches or self.image_size)

    @property
    def classifies(self) -> bool:
        return bool(self.class_weight or self.class_warmup)

    @property
    def augments(self) -> bool:
        return bool(self.crop_scale < 1 or self.flip or self.jitter or self.patch_dropout or self.twins)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if all(self.frozen_towers) and not self.projection:
            raise UserError("Every tower that this run uses is locked, so there is nothing to train; unlock one.")
        if self.lora_rank and not self.top_blocks:
            raise UserError("LoRA updates the top blocks, and top_blocks is 0; raise it.")
        if (self.architecture or self.pretrained_towers) and not self.from_scratch:
            raise UserError("The keys architecture and pretrained_towers describe a new model; add --from-scratch.")
        if self.reshapes and self.keep_text:
            raise UserError(
                "The keys pool_patches and image_size break text search; set keep_text = false, or turn them off."
            )
        needs = {
            "projection": (self.projection, ["labels"]),
            "mine_epochs": (self.mine_epochs, ["labels"]),
            "twins": (self.twins, ["labels"]),
            "class_weight or class_warmup": (self.classifies, ["labels"]),
            "keep_text = false": (not self.keep_text, ["labels", "views"]),
            "queue_size": (self.queue_size, ["labels", "views", "texts"]),
            "the sigmoid loss": (self.loss == "sigmoid", ["captions"]),
            "train_weights": (self.train_weights, ["captions", "views", "texts", "verdicts"]),
        }
        for what, (used, kinds) in needs.items():
            if used and self.pairs and self.pairs not in kinds:
                raise UserError(f"Pairs of {self.pairs} cannot have {what}, which is for {', '.join(kinds)}; drop it.")
        if self.pairs == "views" and not self.augments:
            raise UserError("A picture's two views would be the same; set crop_scale below 1, flip or jitter.")
        if self.pairs == "texts" and self.captions < 2:
            raise UserError("Matching texts takes several captions of a picture at once; set captions to 2 or more.")
        return self


def load_recipe(config: StrPath | Recipe | None = None, **overrides: Any) -> Recipe:
    """A shipped recipe by name, or a TOML file, with the overrides that are not None laid over it.

    Keys that neither gives come from `scratch` for a new model, then from the usual recipe for the kind of pairs, and
    then from `finetune`.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if isinstance(config, Recipe):
        settings = config.model_dump(exclude_unset=True)
    else:
        settings = {} if config is None else _read(config)
    if overrides.get("from_scratch") and not settings.get("from_scratch"):
        settings = {key: value for key, value in settings.items() if key not in _FOR_PRETRAINED}
    settings = _laid_over(settings, overrides)
    if settings.get("from_scratch"):
        settings = _laid_over(_read("scratch"), settings)
    if base := _BASES.get(str(settings.get("pairs"))):
        settings = _laid_over(_read(base), settings)
    try:
        return Recipe(**settings)
    except ValidationError as error:
        raise UserError(_explain(error)) from error


def shipped_recipes() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def _laid_over(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """A length in epochs also replaces one in steps."""
    return {key: value for key, value in lower.items() if key != "max_steps" or "epochs" not in upper} | upper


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
        rules = ", or ".join(one["msg"].replace("Input", "it", 1) for one in error.errors() if one["loc"][0] == key)
        return f"The recipe's {key} cannot be {first['input']!r}; {rules}."
    if close := difflib.get_close_matches(key, Recipe.model_fields, n=1):
        return f"A recipe has no key {key!r}; did you mean {close[0]!r}?"
    return f"A recipe has no key {key!r}; the keys are {', '.join(Recipe.model_fields)}."
