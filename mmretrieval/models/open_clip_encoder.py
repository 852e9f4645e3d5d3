"""Models from open_clip."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import open_clip
import safetensors.torch
from open_clip.transformer import text_global_pool
from PIL import Image
from torch import Tensor, nn

from mmretrieval.cache import cached, read_json
from mmretrieval.errors import UserError, reason
from mmretrieval.models.checkpoint import OPEN_CLIP_CONFIG
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.models.spec import Preprocess


class OpenClipEncoder(DualEncoder):
    network: Any

    def __init__(self, network: Any, tokenizer: Any, config: dict[str, Any]) -> None:
        """`config` is the `model_cfg` that the network was built from."""
        super().__init__(
            network,
            preprocess_of(open_clip.get_model_preprocess_cfg(network)),
            context_length=tokenizer.context_length,
            vocabulary_size=tokenizer.vocab_size,
        )
        self.tokenizer = tokenizer
        self.config = config

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        name = f"local-dir:{folder}"
        config = json.loads((folder / OPEN_CLIP_CONFIG).read_bytes())["model_cfg"]
        text_config = config.get("text_cfg", {})
        overrides = {}
        if tower := text_config.get("hf_model_name"):
            architecture = str(_text_architecture(tower, folder))
            overrides["text_cfg"] = {**text_config, "hf_model_name": architecture, "hf_model_pretrained": False}
        network = open_clip.create_model(name, require_pretrained=True, **overrides)
        return cls(network, open_clip.get_tokenizer(name), config)

    @classmethod
    def from_tag(cls, architecture: str, tag: str) -> Self | None:
        """None if open_clip has no such architecture."""
        config = open_clip.get_model_config(architecture)
        if config is None:
            return None
        pretrained = open_clip.get_pretrained_cfg(architecture, tag)
        if not pretrained:
            tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
            raise UserError(f"open_clip has no weights called {tag!r} for {architecture}; its tags are: {tags}.")
        # With the wrong activation, open_clip only warns.
        quick_gelu = config["quick_gelu"] = pretrained.get("quick_gelu", False)
        try:
            network = open_clip.create_model(architecture, tag, force_quick_gelu=quick_gelu, require_pretrained=True)
            return cls(network, open_clip.get_tokenizer(architecture), config)
        except Exception as error:
            raise UserError(f"Cannot download {architecture}/{tag} ({reason(error)}); check the network.") from error

    @property
    def dimension(self) -> int:
        return self.config["embed_dim"]

    @property
    def has_causal_text(self) -> bool:
        """Whether the text tower is CLIP's own, in which nothing after the end token affects the vector."""
        clip = self.network
        return type(clip) is open_clip.CLIP and clip.attn_mask is not None and clip.text_pool_type == "argmax"

    def image_features(self, pixels: Tensor) -> Tensor:
        return self.network.encode_image(pixels, normalize=False)

    def text_features(self, tokens: Tensor) -> Tensor:
        if not self.has_causal_text:
            return self.network.encode_text(tokens, normalize=False)
        # open_clip's own `encode_text`, without the padding, which is most of its work.
        clip, length = self.network, int(tokens.argmax(dim=1).max()) + 1
        hidden = clip.token_embedding(tokens[:, :length]) + clip.positional_embedding[:length]
        hidden = clip.transformer(hidden, attn_mask=clip.attn_mask[:length, :length])
        pooled, projection = clip.ln_final(text_global_pool(hidden, tokens)), clip.text_projection
        if projection is None:
            return pooled
        return projection(pooled) if isinstance(projection, nn.Module) else pooled @ projection

    def _tokenize(self, texts: Sequence[str]) -> np.ndarray:
        return self.tokenizer(list(texts)).numpy()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        weights = {name: tensor.contiguous() for name, tensor in self.network.state_dict().items()}
        safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
        config = {"model_cfg": self.config, "preprocess_cfg": open_clip.get_model_preprocess_cfg(self.network)}
        (folder / OPEN_CLIP_CONFIG).write_text(json.dumps(config, indent=2))
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(folder)
        if "hf_model_name" in self.config.get("text_cfg", {}):
            self.network.text.config.save_pretrained(folder)


def _text_architecture(tower: str, model: Path) -> Path:
    """A folder with the `config.json` of a transformers text tower, for which open_clip would ask the hub each time."""
    if (model / "config.json").exists():  # `save` puts it there, but published models lack it.
        return model
    from transformers import AutoConfig

    def write(entry: Path) -> None:
        AutoConfig.from_pretrained(tower, trust_remote_code=False).save_pretrained(entry)

    def read(entry: Path) -> Path:
        read_json(entry / "config.json")
        return entry

    return cached("architectures", tower, write, read)


def preprocess_of(config: dict[str, Any]) -> Preprocess:
    height, width = (config["size"],) * 2 if isinstance(config["size"], int) else config["size"]
    fits: dict[str, Any] = {"shortest": "crop", "squash": "squash", "longest": "pad"}
    return Preprocess(
        height,
        width,
        fit=fits[config["resize_mode"]],
        resample=Image.Resampling.BILINEAR if config["interpolation"] == "bilinear" else Image.Resampling.BICUBIC,
        mean=np.broadcast_to(config["mean"], 3).tolist(),
        std=np.broadcast_to(config["std"], 3).tolist(),
        short_side=height if height == width else None,
        fill=config["fill_color"],
    )
