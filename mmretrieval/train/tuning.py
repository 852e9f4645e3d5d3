"""Which weights of a model move, and how their movement gets into the saved model."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.train.recipe import Recipe

log = logging.getLogger(__name__)

# open_clip, timm and transformers share no interface to a tower's parts, but they do share habits of naming.
_IMAGE_SIDE = re.compile(r"visual|vision_model")
_BLOCK_CLASS = re.compile(r"(Block|Layer|Bottleneck|Residual)$")
_OUTPUT_MATRIX = re.compile(r"(\.proj|text_projection)$")
_PLAIN_VIT_BLOCKS = ("LeanBlock", "ResidualAttentionBlock", "CLIPEncoderLayer", "SiglipEncoderLayer", "Block")
_LORA_UP = re.compile(r"(.*)\.parametrizations\.(\w+)\.0\.up")


@dataclass(frozen=True)
class Tower:
    parameters: dict[str, nn.Parameter]
    blocks: list[nn.Module]
    """From the input upwards."""

    @property
    def is_plain_vit(self) -> bool:
        return bool(self.blocks) and type(self.blocks[0]).__name__ in _PLAIN_VIT_BLOCKS


def towers_of(encoder: DualEncoder) -> tuple[Tower, Tower]:
    """The picture tower and the text tower. The temperature belongs to neither."""
    image, text = Tower({}, []), Tower({}, [])
    for name, parameter in encoder.network.named_parameters():
        if not name.startswith("logit_"):
            (image if _IMAGE_SIDE.match(name) else text).parameters[name] = parameter
    inside: tuple[str, ...] = ()
    for name, module in encoder.network.named_modules():
        if (
            name.rpartition(".")[2].isdigit()
            and _BLOCK_CLASS.search(type(module).__name__)
            and not name.startswith(inside)
        ):
            (image if _IMAGE_SIDE.match(name) else text).blocks.append(module)
            inside = (f"{name}.",)
    return image, text


def prepare(encoder: DualEncoder, recipe: Recipe) -> None:
    """Puts the encoder in training mode, with the recipe's weights frozen and its adapters added."""
    image, text = towers_of(encoder)
    for tower, locked in zip((image, text), recipe.frozen_towers, strict=True):
        cut = 0 if recipe.top_blocks == "all" else max(0, len(tower.blocks) - recipe.top_blocks)
        if locked or recipe.lora_rank:
            _freeze(tower.parameters.values())
        elif recipe.top_blocks != "all":
            _freeze(_below(tower, cut))
        if recipe.lora_rank and not locked:
            _add_lora(tower.blocks[cut:], recipe.lora_rank)
    encoder.train()
    for module in encoder.modules():
        frozen = {not parameter.requires_grad for parameter in module.parameters()} == {True}
        # A pretrained model keeps its batch statistics, so that a picture's vector does not depend on its batch.
        if frozen or (isinstance(module, _BatchNorm) and not recipe.from_scratch):
            module.eval()
    if recipe.patch_dropout:
        _drop_patches(image, recipe.patch_dropout)


def tuned_weights(module: nn.Module) -> dict[str, Tensor]:
    """All that training changes: the weights that move, and batch statistics. They are the module's own tensors."""
    weights: dict[str, Tensor] = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    return weights | {name: buffer for name, buffer in module.named_buffers() if ".running_" in name}


@torch.no_grad()
def blend_into(start: DualEncoder, tuned: Mapping[str, Tensor], share: float) -> None:
    """Moves the starting model `share` of the way to the tuned weights, as in WiSE-FT, and merges any adapters."""
    weights, tuned = start.state_dict(), {name: weight.to(start.device) for name, weight in tuned.items()}
    for name, weight in tuned.items():
        if adapter := _LORA_UP.fullmatch(name):
            weights[adapter.expand(r"\1.\2")].addmm_(weight, tuned[name.removesuffix("up") + "down"], alpha=share)
        elif ".parametrizations." not in name:
            weights[name].lerp_(weight.view_as(weights[name]), share)


def _freeze(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(False)


def _below(tower: Tower, cut: int) -> Iterator[nn.Parameter]:
    """The embeddings, the first `cut` blocks, and whatever else is registered before the last of those."""
    order = {parameter: place for place, parameter in enumerate(tower.parameters.values())}
    places = [[order[parameter] for parameter in block.parameters()] for block in tower.blocks]
    end = min(places[cut]) if cut < len(places) else max(places[-1]) + 1 if places else 0
    for name, parameter in tower.parameters.items():
        if name.startswith("token_embedding") or (order[parameter] < end and not _OUTPUT_MATRIX.search(name)):
            yield parameter


class _LowRankUpdate(nn.Module):
    """LoRA. It updates the weight and not the layer, since open_clip's attention holds its matrices bare."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        self.down = nn.Parameter(torch.randn(rank, inputs).to(weight) / inputs**0.5)
        self.up = nn.Parameter(weight.new_zeros(outputs, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def _add_lora(blocks: list[nn.Module], rank: int) -> None:
    for module in [module for block in blocks for module in block.modules()]:
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.ndim == 2:
                parametrize.register_parametrization(module, name, _LowRankUpdate(weight, rank))


def _drop_patches(tower: Tower, share: float) -> None:
    """As in FLIP: the blocks see a random part of each picture's tokens, and always the first, which may be pooled."""

    def drop(block: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        tokens, *rest = inputs
        count, length, _ = tokens.shape
        lots = torch.rand(count, length, device=tokens.device)
        lots[:, 0] = 1
        kept = lots.topk(1 + math.ceil((length - 1) * (1 - share))).indices
        return tokens.take_along_dim(kept[..., None], dim=1), *rest

    if tower.is_plain_vit:
        tower.blocks[0].register_forward_pre_hook(drop)
    else:
        log.warning("The picture tower is not a plain vision transformer, so it trains without patch dropout.")
