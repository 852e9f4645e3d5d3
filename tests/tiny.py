"""Tiny models with random weights, and generated pictures, so that most tests need no download."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 180, 60),
    "blue": (40, 60, 220),
    "yellow": (240, 220, 40),
    "purple": (140, 40, 170),
    "orange": (250, 140, 20),
    "black": (15, 15, 15),
    "white": (240, 240, 240),
}
OPEN_CLIP_CONFIG = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "head_width": 32, "patch_size": 8},
    "text_cfg": {"context_length": 24, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}
_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = {**_TOWER, "image_size": 32, "patch_size": 8}


def picture(seed, size=(64, 48), colour=None):
    """A smooth random picture, tinted towards one of `COLOURS` if that is named."""
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3))
    if colour:
        blobs = 0.2 * blobs + 0.8 * np.array(COLOURS[colour])
    return Image.fromarray(blobs.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def write_tar(path, members, mode="w"):
    """Writes `{name: bytes or text}`, or a list of such pairs, in order."""
    with tarfile.open(path, mode) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_colour_shard(path, count, first_seed=0):
    """A shard of tinted pictures, each with two captions that name the colour, and the colour's number as `cls`."""
    members = {}
    for seed in range(first_seed, first_seed + count):
        number = seed % len(COLOURS)
        colour = list(COLOURS)[number]
        members[f"{seed:05d}.jpg"] = encoded(picture(seed, colour=colour))
        members[f"{seed:05d}.txt"] = f"a {colour} picture\nsomething {colour}"
        members[f"{seed:05d}.cls"] = str(number)
    return write_tar(path, members)


def _roughen(network, seed):
    """Gives norms and biases values of their own, so that code which drops one is caught."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.ndim == 1 and "logit" not in name:
                parameter += 0.05 * torch.randn(parameter.shape, generator=generator)


def save_open_clip(folder, seed=0, config=OPEN_CLIP_CONFIG, preprocess=None):
    import open_clip
    import safetensors.torch
    import torch

    folder.mkdir(parents=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}}))
    torch.manual_seed(seed)
    network = open_clip.create_model(f"local-dir:{folder}")
    _roughen(network, seed)
    safetensors.torch.save_file(network.state_dict(), folder / "open_clip_model.safetensors")
    return folder


def save_transformers_clip(folder, seed=0):
    import open_clip
    import torch
    import transformers

    simple = open_clip.SimpleTokenizer()
    vocabulary = {token: number for token, number in simple.encoder.items() if number < 49406}
    vocabulary |= {"<|startoftext|>": 49406, "<|endoftext|>": 49407}
    config = transformers.CLIPConfig(
        text_config={**_TOWER, "max_position_embeddings": 24}, vision_config=_VISION, projection_dim=32
    )
    torch.manual_seed(seed)
    network = transformers.CLIPModel(config)
    _roughen(network, seed)
    network.save_pretrained(folder)
    transformers.CLIPTokenizer(vocab=vocabulary, merges=list(simple.bpe_ranks)).save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    return folder


def save_siglip(folder, seed=0):
    """Shaped like SigLIP 2, with a tokenizer that keeps letter case and falls back to bytes."""
    import tokenizers
    import torch
    import transformers

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    corpus = [f"a▁photo▁of▁a▁{colour}▁picture▁something" for colour in COLOURS] + ["abcdefghijklmnopqrstuvwxyzABC.,"]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator(
        corpus, tokenizers.trainers.BpeTrainer(vocab_size=340, special_tokens=special, show_progress=False)
    )
    bpe = json.loads(learner.to_str())["model"]
    tokenizer = transformers.GemmaTokenizer(
        vocab=bpe["vocab"], merges=list(map(tuple, bpe["merges"])), add_eos_token=True, padding_side="right"
    )
    text = {**_TOWER, "max_position_embeddings": 24, "vocab_size": len(tokenizer), "bos_token_id": 2, "eos_token_id": 1}
    torch.manual_seed(seed)
    network = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=_VISION))
    _roughen(network, seed)
    network.logit_scale.data.fill_(4.72)  # SigLIP 2's own, above the 4.6 at which CLIP clamps.
    network.logit_bias.data.fill_(-16.8)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}, resample=2).save_pretrained(folder)
    return folder
