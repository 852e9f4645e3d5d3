"""Models with random weights."""

import json
import math
from copy import deepcopy
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip.tokenizer import HFTokenizer

from mmretrieval.errors import UserError, reason
from mmretrieval.files import staged
from mmretrieval.models.checkpoint import OPEN_CLIP_CONFIG
from mmretrieval.models.names import find_checkpoint
from mmretrieval.models.open_clip_encoder import OpenClipEncoder
from mmretrieval.train.notices import without_warnings
from mmretrieval.train.recipe import Recipe
from mmretrieval.train.step import seed_torch

_INITIAL_LOGIT_SCALE, _INITIAL_LOGIT_BIAS = math.log(10), -10.0  # SigLIP's.


def save_new_model(recipe: Recipe, folder: Path) -> None:
    """The architecture is that of `recipe.model`, which may be a bare open_clip name, or else `recipe.architecture`."""
    seed_torch(recipe.seed)
    with staged(folder) as draft, without_warnings("open_clip"):  # It warns that the weights are random.
        if recipe.model and recipe.model not in open_clip.list_models():
            _save_like(recipe.model, draft)
        elif config := open_clip.get_model_config(recipe.model) if recipe.model else deepcopy(recipe.architecture):
            try:
                _save_open_clip(config, draft, pretrained_towers=recipe.pretrained_towers)
            except Exception as error:  # open_clip, timm and transformers each have their own.
                raise UserError(f"Cannot build the model ({reason(error)}); check the architecture.") from error
        else:
            raise UserError("A new model needs an architecture; add --model ViT-B-32, or use the recipe scratch-small.")


def _save_open_clip(config: dict[str, Any], folder: Path, *, pretrained_towers: bool) -> None:
    folder.mkdir()
    text = config["text_cfg"]
    if "hf_model_name" in text:
        text.setdefault("hf_tokenizer_name", text["hf_model_name"])
    if "hf_tokenizer_name" in text:
        HFTokenizer(text["hf_tokenizer_name"]).save_pretrained(folder)
    (folder / OPEN_CLIP_CONFIG).write_text(json.dumps({"model_cfg": config}))
    name = f"local-dir:{folder}"
    network = open_clip.create_model(name, pretrained_image=pretrained_towers, pretrained_text=pretrained_towers)
    OpenClipEncoder(network, open_clip.get_tokenizer(name), config).save(folder)


def _save_like(model: str, folder: Path) -> None:
    """The architecture, preprocessing and tokenizer of an existing model."""
    encoder = find_checkpoint(model).load()
    encoder.save(folder)
    if isinstance(encoder, OpenClipEncoder):
        encoder.network = open_clip.create_model(f"local-dir:{folder}", load_weights=False, pretrained_text=False)
    else:
        encoder.network = type(encoder.network)(encoder.network.config)
    if encoder.logit_bias is not None:
        torch.nn.init.constant_(encoder.logit_scale, _INITIAL_LOGIT_SCALE)
        torch.nn.init.constant_(encoder.logit_bias, _INITIAL_LOGIT_BIAS)
    encoder.save(folder)
