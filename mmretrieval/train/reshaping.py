"""Changes to the shape of a picture tower that no longer has to answer text. open_clip still loads the result."""

import open_clip
from torch import nn

from mmretrieval.models.open_clip_encoder import preprocess_of
from mmretrieval.train.lean_clip import LeanClip
from mmretrieval.train.recipe import Recipe


def reshape(encoder: LeanClip, recipe: Recipe) -> bool:
    """Whether anything has changed."""
    pooled = recipe.pool_patches and _pool_patches(encoder)
    shrunk = recipe.image_size > 0 and _shrink_input(encoder, recipe.image_size)
    return pooled or shrunk


def _pool_patches(encoder: LeanClip) -> bool:
    """The class token keeps what a caption would say, and the patches what it would not, such as whose face this is.

    The last block goes, because nothing has ever trained its output for them.
    """
    vit = encoder.network.visual
    if vit.pool_type == "avg":
        return False
    blocks, vit.pool_type = vit.transformer.resblocks, "avg"
    if len(blocks) > 1:
        del blocks[-1]
    encoder.config["vision_cfg"] |= {"layers": len(blocks), "pool_type": vit.pool_type}
    return True


def _shrink_input(encoder: LeanClip, most: int) -> bool:
    """To as many whole patches as fit in `most` pixels a side."""
    vit = encoder.network.visual
    grid = tuple(max(1, most // side) for side in vit.patch_size)
    if any(new >= old for new, old in zip(grid, vit.grid_size, strict=True)):
        return False
    vit.grid_size, vit.image_size = grid, tuple(count * side for count, side in zip(grid, vit.patch_size, strict=True))
    weights = {"visual.positional_embedding": vit.positional_embedding.detach()}
    open_clip.model.resize_pos_embed(weights, encoder.network)
    vit.positional_embedding = nn.Parameter(*weights.values())
    settings = open_clip.get_model_preprocess_cfg(encoder.network) | {"size": vit.image_size}
    open_clip.set_model_preprocess_cfg(encoder.network, settings)
    encoder.config["vision_cfg"]["image_size"], encoder.preprocess = vit.image_size, preprocess_of(settings)
    return True
