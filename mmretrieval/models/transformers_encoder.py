"""CLIP and SigLIP models from transformers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor

from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.models.spec import Preprocess

MODEL_TYPES = ("clip", "siglip")


class TransformersEncoder(DualEncoder):
    network: Any

    def __init__(self, network: Any, tokenizer: Any, image_processor: Any) -> None:
        text_config = network.config.text_config
        super().__init__(
            network,
            _preprocess(image_processor),
            context_length=text_config.max_position_embeddings,
            vocabulary_size=text_config.vocab_size,
        )
        self.tokenizer = tokenizer
        self.image_processor = image_processor
        self.is_siglip = network.config.model_type == "siglip"

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        local = {"local_files_only": True, "trust_remote_code": False}
        with _quiet():
            config = transformers.AutoConfig.from_pretrained(folder, **local)
            if config.model_type not in MODEL_TYPES:
                raise ValueError(f"its type is {config.model_type}")
            network, report = transformers.AutoModel.from_pretrained(
                folder, config=config, dtype=torch.float32, output_loading_info=True, **local
            )
            if missing := sorted(report["missing_keys"]):  # transformers fills these with random numbers.
                raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **local)
            if len(tokenizer) <= len(tokenizer.all_special_ids):  # With no files, transformers makes an empty one.
                raise ValueError("it lacks its tokenizer's files")
            return cls(network, tokenizer, transformers.AutoImageProcessor.from_pretrained(folder, **local))

    @property
    def dimension(self) -> int:
        config = self.network.config
        return config.vision_config.hidden_size if self.is_siglip else config.projection_dim

    def image_features(self, pixels: Tensor) -> Tensor:
        return self.network.get_image_features(pixel_values=pixels).pooler_output

    def text_features(self, tokens: Tensor) -> Tensor:
        if not self.is_siglip:
            # CLIP's tower is causal, so padding can go. SigLIP attends to it, unmasked, and pools its end.
            tokens = tokens[:, : int((tokens == self.tokenizer.eos_token_id).int().argmax(dim=1).max()) + 1]
        return self.network.get_text_features(input_ids=tokens).pooler_output

    def _tokenize(self, texts: Sequence[str]) -> np.ndarray:
        # Both families were trained on lower case, but SigLIP 2's tokenizer leaves that to its caller.
        encoded = self.tokenizer(
            [text.lower() for text in texts],
            padding="max_length",
            padding_side="right",
            max_length=self.context_length,
            truncation=True,
        )
        return np.array(encoded["input_ids"], dtype=np.int64)

    def save(self, folder: Path) -> None:
        with _quiet():
            for part in (self.network, self.tokenizer, self.image_processor):
                part.save_pretrained(folder)


def _preprocess(processor: Any) -> Preprocess:
    crops = bool(processor.do_center_crop)
    frame = processor.crop_size if crops else processor.size
    short_side = processor.size.get("shortest_edge")
    if not (processor.do_resize and frame.get("height")) or (crops and not short_side and processor.size != frame):
        raise ValueError("its image processor neither crops from the shorter side nor resizes to a fixed size")
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return Preprocess(
        frame["height"],
        frame["width"],
        fit="crop" if crops and short_side else "squash",
        resample=int(processor.resample),
        mean=(np.broadcast_to(mean, 3) / unit).tolist(),
        std=(np.broadcast_to(std, 3) / unit).tolist(),
        short_side=short_side,
        floor_offset=True,
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides transformers' bars and load reports. What matters in them is raised as an error."""
    logs = transformers.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()
