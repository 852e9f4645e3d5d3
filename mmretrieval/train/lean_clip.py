"""open_clip's CLIP with the work left out that cannot change its vectors. Its weights keep their names."""

from typing import Any

import numpy as np
import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, silu

from mmretrieval.models.open_clip_encoder import OpenClipEncoder

ROW_LENGTH = 128
"""Tokens in a row of packed captions. Longer rows waste less at their ends, and more in attention."""
_QUICK_GELU_SCALE = 1.702

Wanted = tuple[Tensor, Tensor] | None
"""The rows and places of the tokens that are pooled. None: each row's first."""


class LeanClip(OpenClipEncoder):
    """Captions share rows and are not padded, and each tower's last MLP runs only on the tokens that are pooled."""

    def __init__(self, plain: OpenClipEncoder) -> None:
        """Takes over the network of an encoder that `suits`."""
        super().__init__(plain.network, plain.tokenizer, plain.config)
        for stack in (self.network.visual.transformer, self.network.transformer):
            stack.resblocks = nn.ModuleList(map(LeanBlock, stack.resblocks))

    @staticmethod
    def suits(encoder: OpenClipEncoder) -> bool:
        """Whether the model is built as OpenAI's vision transformers are."""
        clip, vit = encoder.network, encoder.network.visual
        return (
            encoder.has_causal_text
            and isinstance(clip.text_projection, nn.Parameter)
            and type(vit) is VisionTransformer
            and vit.pool_type in ("tok", "avg")
            and vit.attn_pool is None
            and {type(stack.resblocks[0]) for stack in (vit.transformer, clip.transformer)} == {ResidualAttentionBlock}
        )

    def image_features(self, pixels: Tensor) -> Tensor:
        vit = self.network.visual
        hidden = vit._embeds(pixels)
        if vit.pool_type == "tok":
            return vit.ln_post(_run(vit.transformer, hidden, None, None)) @ vit.proj
        for block in vit.transformer.resblocks:
            hidden = block(hidden, None)
        return vit._pool(hidden)[0] @ vit.proj

    def text_features(self, tokens: Tensor) -> Tensor:
        clip = self.network
        captions, places, ends = (part.to(tokens.device) for part in pack((tokens.argmax(dim=1) + 1).tolist()))
        hidden = clip.token_embedding(tokens[captions, places]) + embedding(places, clip.positional_embedding)
        mask = (captions[:, :, None] == captions[:, None, :]).tril()[:, None]
        width = captions.shape[1]
        return clip.ln_final(_run(clip.transformer, hidden, mask, (ends // width, ends % width))) @ clip.text_projection


class LeanBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.ln_1, self.attn, self.ls_1 = block.ln_1, block.attn, block.ls_1
        self.ln_2, self.mlp, self.ls_2 = block.ln_2, block.mlp, block.ls_2

    def forward(self, hidden: Tensor, mask: Tensor | None, last: bool = False, wanted: Wanted = None) -> Tensor:
        """[rows, length, width] to the same, or in the `last` block to [n, width]: only the tokens that are pooled."""
        normed = self.ln_1(hidden)
        if last and wanted is None:
            hidden = hidden[:, 0] + self.ls_1(self.attn(normed[:, :1], k_x=normed, v_x=normed)[:, 0])
        else:
            hidden = hidden + self.ls_1(self.attn(normed, attn_mask=mask))
            hidden = hidden if wanted is None else hidden[wanted]
        return hidden + self.ls_2(self._feed_forward(self.ln_2(hidden)))

    def _feed_forward(self, normed: Tensor) -> Tensor:
        if type(self.mlp.gelu) is not QuickGELU:
            return self.mlp(normed)
        # QuickGELU(x) is SiLU(kx) / k. With k applied outside, the wide layer takes one pass over memory, not three.
        widen, narrow, k = self.mlp.c_fc, self.mlp.c_proj, _QUICK_GELU_SCALE
        wide = silu(linear(normed * k, widen.weight, widen.bias * k))
        # Not `torch.add(bias, product, alpha=1 / k)`: torch.compile 2.14 fuses that and loses the factor.
        return linear(wide, narrow.weight) / k + narrow.bias


def pack(lengths: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Lays captions end to end in rows.

    Returns each slot's caption (-1 if it is spare) and its place in that caption, both [rows, row length], and each
    caption's last slot, counted through all rows.
    """
    width = max(min(ROW_LENGTH, sum(lengths)), *lengths)
    starts, used = [], 0
    for length in lengths:
        if (room := -used % width) < length:
            used += room
        starts.append(used)
        used += length
    owners = np.repeat(np.arange(len(lengths)), lengths)
    steps = np.arange(len(owners)) - np.searchsorted(owners, owners)
    slots = np.tile([[-1], [0]], used + -used % width)
    slots[:, np.take(starts, owners) + steps] = owners, steps
    captions, places = torch.from_numpy(slots).view(2, -1, width)
    return captions, places, torch.from_numpy(np.add(starts, lengths) - 1)


def _run(stack: Any, hidden: Tensor, mask: Tensor | None, wanted: Wanted) -> Tensor:
    *lower, last = stack.resblocks
    for block in lower:
        hidden = block(hidden, mask)
    return last(hidden, mask, True, wanted)
