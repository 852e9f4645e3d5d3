"""open_clip's CLIP with the work left out that cannot change its vectors. Its weights keep their names."""

from typing import Any

import torch
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, silu

from mmretrieval.models.open_clip_encoder import OpenClipEncoder

ROW_LENGTH = 128
"""Tokens in a row of packed captions. Longer rows waste less at their ends, and more in attention."""
_QUICK_GELU_SCALE = 1.702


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
            and (vit.pool_type, vit.attn_pool) == ("tok", None)
            and {type(stack.resblocks[0]) for stack in (vit.transformer, clip.transformer)} == {ResidualAttentionBlock}
        )

    def image_features(self, pixels: Tensor) -> Tensor:
        vit = self.network.visual
        rows = torch.arange(len(pixels), device=pixels.device)
        pooled = _run(vit.transformer, vit._embeds(pixels), None, (rows, torch.zeros_like(rows)))
        return vit.ln_post(pooled) @ vit.proj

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

    def forward(self, hidden: Tensor, mask: Tensor | None, wanted: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """[rows, length, width] to the same, or to [n, width] if only the tokens at n rows and places are `wanted`."""
        hidden = hidden + self.ls_1(self.attn(self.ln_1(hidden), attn_mask=mask))
        if wanted is not None:
            hidden = hidden[wanted]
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


def _run(stack: Any, hidden: Tensor, mask: Tensor | None, wanted: tuple[Tensor, Tensor]) -> Tensor:
    *lower, last = stack.resblocks
    for block in lower:
        hidden = block(hidden, mask)
    return last(hidden, mask, wanted)
