"""Reading towers out of torch models. A variant that is misread here fails the engine's check, and is not used."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from mmretrieval.encode.cpu.weights import Activation, Block, Linear, Norm, Patches, Tower, UnsupportedError, identity
from mmretrieval.models.dual_encoder import DualEncoder

_UNKNOWN = "it is not a plain transformer"
_TRANSFORMERS_ACTIVATIONS: dict[str, Activation] = {
    "quick_gelu": "quick_gelu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def image_tower(encoder: DualEncoder) -> tuple[Patches, Tower]:
    network: Any = encoder.network
    match type(network).__name__:
        case "CLIPModel":
            vision = network.vision_model
            tower = Tower(
                **_transformers_trunk(vision),
                pool="first",
                first_norm=_norm(vision.pre_layrnorm),
                final_norm=_norm(vision.post_layernorm),
                head=_linear(network.visual_projection),
            )
            return _patches(vision.embeddings.patch_embedding, vision.embeddings.class_embedding), tower
        case "SiglipModel":
            vision = network.vision_model
            trunk = _transformers_trunk(vision)
            trunk["blocks"].append(_siglip_pooling_block(vision))
            tower = Tower(**trunk, pool="probe", final_norm=None, head=identity(encoder.dimension))
            return _patches(vision.embeddings.patch_embedding, None), tower
    visual = network.visual
    if type(visual).__name__ != "VisionTransformer" or visual.attn_pool or visual.pool_type not in ("tok", "avg"):
        raise UnsupportedError(_UNKNOWN)
    tower = Tower(
        **_open_clip_trunk(visual),
        pool="first" if visual.pool_type == "tok" else "mean",
        first_norm=None if isinstance(visual.ln_pre, nn.Identity) else _norm(visual.ln_pre),
        final_norm=_norm(visual.ln_post),
        norm_before_mean=not visual.final_ln_after_pool,
        head=_projection(visual.proj, encoder.dimension),
    )
    return _patches(visual.conv1, visual.class_embedding), tower


def text_tower(encoder: DualEncoder) -> tuple[np.ndarray, Tower]:
    """The token embeddings [vocabulary, width], and the tower. A causal tower takes its tokens without padding."""
    network: Any = encoder.network
    kind = type(network).__name__
    if kind in ("CLIPModel", "SiglipModel"):
        text = network.text_model
        tower = Tower(
            **_transformers_trunk(text),
            pool="last",
            causal=kind == "CLIPModel",
            final_norm=_norm(text.final_layer_norm),
            head=_linear(network.text_projection if kind == "CLIPModel" else text.head),
        )
        return _array(text.embeddings.token_embedding.weight), tower
    text = getattr(network, "text", network)
    if type(text).__name__ not in ("CLIP", "TextTransformer"):
        raise UnsupportedError(_UNKNOWN)
    tower = Tower(
        **_open_clip_trunk(text),
        pool="last",
        causal=text.attn_mask is not None,
        final_norm=_norm(text.ln_final),
        head=_projection(text.text_projection, encoder.dimension),
    )
    return _array(text.token_embedding.weight), tower


def _transformers_trunk(model: Any) -> dict[str, Any]:
    if model.config.hidden_act not in _TRANSFORMERS_ACTIVATIONS:
        raise UnsupportedError(_UNKNOWN)

    def block(layer: Any) -> Block:
        attention = layer.self_attn
        projections = map(_linear, (attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj))
        return _block(layer.layer_norm1, *projections, norm=layer.layer_norm2, mlp=(layer.mlp.fc1, layer.mlp.fc2))

    return {
        "positions": _array(model.embeddings.position_embedding.weight),
        "blocks": [block(layer) for layer in model.encoder.layers],
        "heads": model.config.num_attention_heads,
        "activation": _TRANSFORMERS_ACTIVATIONS[model.config.hidden_act],
    }


def _open_clip_trunk(model: Any) -> dict[str, Any]:
    layers = model.transformer.resblocks
    activation = layers[0].mlp.gelu
    if type(layers[0]).__name__ != "ResidualAttentionBlock" or not isinstance(layers[0].ls_1, nn.Identity):
        raise UnsupportedError(_UNKNOWN)
    gelu = "gelu_tanh" if getattr(activation, "approximate", None) == "tanh" else "gelu"
    return {
        "positions": _array(model.positional_embedding),
        "blocks": [
            _block(layer.ln_1, *_packed_attention(layer.attn), norm=layer.ln_2, mlp=(layer.mlp.c_fc, layer.mlp.c_proj))
            for layer in layers
        ],
        "heads": layers[0].attn.num_heads,
        "activation": "quick_gelu" if type(activation).__name__ == "QuickGELU" else gelu,
    }


def _siglip_pooling_block(vision: Any) -> Block:
    head = vision.head
    query, *others = _packed_attention(head.attention)
    constant = Linear(np.zeros_like(query.weight), _array(head.probe).ravel() @ query.weight + query.bias)
    return _block(vision.post_layernorm, constant, *others, norm=head.layernorm, mlp=(head.mlp.fc1, head.mlp.fc2))


def _block(first_norm: Any, *attention: Linear, norm: Any, mlp: tuple[Any, Any]) -> Block:
    query, key, value, out = attention
    return Block(_norm(first_norm), query, key, value, out, _norm(norm), _linear(mlp[0]), _linear(mlp[1]))


def _packed_attention(attention: Any) -> list[Linear]:
    weights, biases = np.split(_array(attention.in_proj_weight), 3), np.split(_array(attention.in_proj_bias), 3)
    return [
        *(Linear(weight.T, bias) for weight, bias in zip(weights, biases, strict=True)),
        _linear(attention.out_proj),
    ]


def _patches(convolution: Any, class_token: Tensor | None) -> Patches:
    weight = _array(convolution.weight).transpose(2, 3, 1, 0)
    projection = _affine(weight.reshape(-1, weight.shape[-1]), convolution.bias)
    return Patches(len(weight), projection, None if class_token is None else _array(class_token))


def _projection(projection: Any, dimension: int) -> Linear:
    if projection is None:
        return identity(dimension)
    return _linear(projection) if isinstance(projection, nn.Linear) else _affine(_array(projection), None)


def _linear(layer: Any) -> Linear:
    return _affine(_array(layer.weight).T, layer.bias)


def _affine(weight: np.ndarray, bias: Tensor | None) -> Linear:
    return Linear(weight, np.zeros(weight.shape[1], np.float32) if bias is None else _array(bias))


def _norm(layer: Any) -> Norm:
    if not isinstance(layer, nn.LayerNorm):
        raise UnsupportedError(_UNKNOWN)
    ones = np.ones(layer.normalized_shape, np.float32)
    scale, shift = (
        default if values is None else _array(values)
        for values, default in ((layer.weight, ones), (layer.bias, 0 * ones))
    )
    return Norm(scale, shift, layer.eps)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()
