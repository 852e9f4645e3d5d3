import json
import shutil
import socket

import numpy as np
import open_clip
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmretrieval import UserError, load_model
from mmretrieval.models.names import find_checkpoint
from mmretrieval.models.open_clip_encoder import OpenClipEncoder
from mmretrieval.models.preprocess import fit_picture
from mmretrieval.models.spec import Preprocess

TEXTS = ["A Red picture", "something", "", "two   spaces &amp; “quotes”", "far too many words " * 20]
PICTURES = [tiny.picture(seed, size) for seed, size in enumerate([(64, 48), (37, 101), (500, 333), (20, 20)])]


@torch.no_grad()
def library_vectors(folder, pictures, texts):
    """What the model's own library computes, with none of our code."""
    if (folder / "open_clip_config.json").exists():
        network, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
        images = network.eval().encode_image(torch.stack([transform(picture) for picture in pictures]))
        words = network.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(texts))
    else:
        network, processor = (
            kind.from_pretrained(folder) for kind in (transformers.AutoModel, transformers.AutoProcessor)
        )
        images = network.get_image_features(**processor(images=pictures, return_tensors="pt")).pooler_output
        padding = {"padding": "max_length", "max_length": network.config.text_config.max_position_embeddings}
        tokens = processor.tokenizer([text.lower() for text in texts], truncation=True, return_tensors="pt", **padding)
        words = network.get_text_features(input_ids=tokens.input_ids).pooler_output
    return [torch.nn.functional.normalize(vectors).numpy() for vectors in (images, words)]


def worst_cosine(model, expected, pictures=PICTURES, texts=TEXTS):
    found = model.encode_images(pictures), model.encode_texts(texts)
    assert all(vectors.dtype == np.float32 for vectors in found)
    return min((ours * theirs).sum(axis=1).min() for ours, theirs in zip(found, expected, strict=True))


def test_exact_vectors_are_the_librarys_own(model_folder):
    assert worst_cosine(load_model(model_folder, exact=True), library_vectors(model_folder, PICTURES, TEXTS)) >= 0.9999


def test_a_processors_own_scaling_is_kept(siglip_folder, tmp_path):
    folder = shutil.copytree(siglip_folder, tmp_path / "model")
    transformers.AutoImageProcessor.from_pretrained(folder, rescale_factor=1 / 100).save_pretrained(folder)
    assert worst_cosine(load_model(folder, exact=True), library_vectors(folder, PICTURES, TEXTS)) >= 0.9999


def test_a_saved_model_loads_in_its_library(model_folder, tmp_path):
    find_checkpoint(model_folder).load().save(tmp_path / "saved")
    saved, original = (library_vectors(folder, PICTURES, TEXTS) for folder in (tmp_path / "saved", model_folder))
    np.testing.assert_array_equal(np.concatenate(saved), np.concatenate(original))


@pytest.mark.pretrained
@pytest.mark.parametrize(("preset", "texts"), [("fast", ["a cat", "an astronaut"]), ("quality", ["一只猫", "宇航员"])])
def test_presets_match_their_libraries_and_find_things(preset, texts, own_cache, monkeypatch):
    from mmretrieval.data.examples import example_pictures

    files = {path.stem: path for path in example_pictures()}
    # All in sRGB: we apply any other colour profile, and the libraries do not.
    pictures = [Image.open(files[name]).convert("RGB") for name in ("chelsea", "astronaut", "coffee")]
    expected = library_vectors(find_checkpoint(preset).folder, pictures, [*texts, *TEXTS])
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a cached model needs no network"))
    assert worst_cosine(load_model(preset, exact=True), expected, pictures, [*texts, *TEXTS]) >= 0.9999
    model = load_model(preset)
    assert worst_cosine(model, expected, pictures, [*texts, *TEXTS]) >= 0.995
    assert (model.encode_texts(texts) @ model.encode_images(pictures).T).argmax(axis=1).tolist() == [0, 1]
    assert bool(model.caveats(["一只猫"])) == (preset == "fast")


@given(
    size=st.tuples(st.integers(8, 300), st.integers(8, 300)),
    mode=st.sampled_from([("shortest", "crop"), ("squash", "squash"), ("longest", "pad")]),
    frame=st.sampled_from([(32, 32), (24, 40)]),
)
def test_fitting_gives_open_clips_pixels(size, mode, frame):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    transform = open_clip.image_transform(frame, False, mean=(0, 0, 0), std=(1, 1, 1), resize_mode=mode[0])
    preprocess = Preprocess(
        *frame, mode[1], Image.Resampling.BICUBIC, [], [], short_side=32 if frame == (32, 32) else None
    )
    expected = 255 * transform(picture).permute(1, 2, 0).numpy()
    assert np.abs(fit_picture(picture, preprocess) - expected).mean() < 0.5


def test_an_open_clip_tag_keeps_its_activation_and_preprocessing(open_clip_folder, tmp_path, monkeypatch):
    weights = {
        "file": str(open_clip_folder / "open_clip_model.safetensors"),
        "quick_gelu": True,
        "mean": (0.1, 0.2, 0.3),
    }
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", {**tiny.OPEN_CLIP_CONFIG, "quick_gelu": False})
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"tag": weights})
    encoder = find_checkpoint("Tiny/tag").load()
    assert isinstance(encoder, OpenClipEncoder)
    assert type(encoder.network.visual.transformer.resblocks[0].mlp.gelu).__name__ == "QuickGELU"
    assert encoder.preprocess.mean == [0.1, 0.2, 0.3]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("fastest", "no model or folder"), ("./runs/none", "no model or folder"), ("ViT-B-32/opnai", "tags are: openai")],
)
def test_unknown_models_are_refused(name, cause):
    with pytest.raises(UserError, match=cause):
        load_model(name)


@pytest.mark.parametrize("damage", ["no weights", "one weight missing", "cut off"])
def test_a_damaged_model_never_gets_random_weights(damage, model_folder, tmp_path):
    [file] = shutil.copytree(model_folder, tmp_path / "model").glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    if damage == "no weights":
        file.unlink()
    elif damage == "cut off":
        file.write_bytes(file.read_bytes()[:-100])
    else:
        del weights[next(name for name in weights if "mlp" in name)]
        safetensors.torch.save_file(weights, file)
    with pytest.raises(UserError, match="model"):
        load_model(tmp_path / "model")


def test_a_model_without_its_tokenizer_is_refused(clip_folder, tmp_path):
    shutil.copytree(clip_folder, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match="tokenizer"):
        load_model(tmp_path / "model")


def test_the_fingerprint_follows_content_and_nothing_else(open_clip_folder, tmp_path):
    copy = shutil.copytree(open_clip_folder, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    assert find_checkpoint(copy).fingerprint == find_checkpoint(open_clip_folder).fingerprint
    config = {"model_cfg": tiny.OPEN_CLIP_CONFIG, "preprocess_cfg": {"resize_mode": "squash"}}
    (copy / "open_clip_config.json").write_text(json.dumps(config))
    assert find_checkpoint(copy).fingerprint != find_checkpoint(open_clip_folder).fingerprint


def test_an_unusable_device_is_refused(open_clip_folder):
    with pytest.raises(UserError, match="device 'cuda:99'"):
        load_model(open_clip_folder, device="cuda:99")


@pytest.mark.parametrize(
    ("text", "caveat"),
    [
        ("un café près du château", None),
        ("собака", "only English"),
        ("red " * 21, None),
        ("red " * 23, "end of the text is ignored"),
        ("odd byte \udcff", None),
    ],
)
def test_a_model_says_what_it_cannot_read(text, caveat, model, caplog):
    model.encode_texts([text])
    assert caveat in caplog.text if caveat else not caplog.text


def test_no_inputs_give_no_vectors(model):
    assert model.encode_texts([]).shape == model.encode_images([]).shape == (0, 32)


def test_a_model_that_changes_while_open_is_not_mixed_up(model, open_clip_folder, tmp_path):
    folder = shutil.copytree(open_clip_folder, tmp_path / "model")
    opened = load_model(folder, exact=True)  # Known by its fingerprint, so its weights are not read yet.
    shutil.rmtree(folder)
    tiny.save_open_clip(folder, seed=1)
    with pytest.raises(UserError, match="changed since it was opened"):
        opened.encode_texts(["red"])


def test_a_text_towers_architecture_is_looked_up_once(tmp_path):
    published = tmp_path / "bert"  # It stands for a repository on the hub.
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=49408, **sizes)).save_pretrained(published)
    text = {"hf_model_name": str(published), "hf_pooler_type": "mean_pooler"}
    folder = tiny.save_open_clip(tmp_path / "model", config={**tiny.OPEN_CLIP_CONFIG, "text_cfg": text})
    first = load_model(folder, exact=True).encode_texts(["red"])
    shutil.rmtree(published)
    assert np.array_equal(load_model(folder, exact=True).encode_texts(["red"]), first)
