"""open_clip's CLIP with the work left out that cannot change its vectors."""

from typing import Any

import torch
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import embedding

from mmretrieval.models.open_clip_encoder import OpenClipEncoder

ROW_LENGTH = 128
"""Tokens in a row of packed captions. Longer rows waste less at their ends, and more in attention."""


class LeanClip(OpenClipEncoder):
    """Captions share rows and are not padded, and each tower's last MLP runs only on the tokens that are pooled."""

    def image_features(self, pixels: Tensor) -> Tensor:
        vit = self.network.visual
        if not (type(vit) is VisionTransformer and vit.pool_type == "tok" and not vit.attn_pool and _is_plain(vit)):
            return super().image_features(pixels)
        hidden = vit._embeds(pixels)
        *lower, last = vit.transformer.resblocks
        for block in lower:
            hidden = block(hidden)
        normed = last.ln_1(hidden)
        pooled = hidden[:, :1] + last.ls_1(last.attention(normed[:, :1], normed, normed))
        return vit.ln_post(_feed_forward(last, pooled[:, 0])) @ vit.proj

    def text_features(self, tokens: Tensor) -> Tensor:
        clip = self.network
        if not (self.has_causal_text and _is_plain(clip) and isinstance(clip.text_projection, nn.Parameter)):
            return super().text_features(tokens)
        captions, places, ends = (part.to(tokens.device) for part in pack((tokens.argmax(dim=1) + 1).tolist()))
        hidden = clip.token_embedding(tokens[captions, places]) + embedding(places, clip.positional_embedding)
        mask = (captions[:, :, None] == captions[:, None, :]).tril()[:, None]
        *lower, last = clip.transformer.resblocks
        for block in lower:
            hidden = block(hidden, attn_mask=mask)
        hidden = hidden + last.ls_1(last.attention(last.ln_1(hidden), attn_mask=mask))
        return clip.ln_final(_feed_forward(last, hidden.flatten(0, 1)[ends])) @ clip.text_projection


def pack(lengths: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Lays captions end to end in rows.

    Returns each slot's caption (-1 if it is spare) and its place in that caption, both [rows, row length], and each
    caption's last slot, counted through all rows.
    """
    width = max(min(ROW_LENGTH, sum(lengths)), *lengths)
    slots: list[tuple[int, int]] = []
    ends = []
    for caption, length in enumerate(lengths):
        if (room := -len(slots) % width) < length:
            slots += [(-1, 0)] * room
        slots += [(caption, place) for place in range(length)]
        ends.append(len(slots) - 1)
    slots += [(-1, 0)] * (-len(slots) % width)
    captions, places = torch.tensor(slots).view(-1, width, 2).unbind(dim=2)
    return captions, places, torch.tensor(ends)


def _is_plain(tower: Any) -> bool:
    blocks = tower.transformer.resblocks
    return len(blocks) > 1 and type(blocks[-1]) is ResidualAttentionBlock


def _feed_forward(block: Any, hidden: Tensor) -> Tensor:
    return hidden + block.ls_2(block.mlp(block.ln_2(hidden)))
