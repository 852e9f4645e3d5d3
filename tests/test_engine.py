import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import sentencepiece
import tiny
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmretrieval import UserError, load_model
from mmretrieval.cache import cached
from mmretrieval.data.parallel import map_ahead
from mmretrieval.encode.cpu import build, calibration, int8
from mmretrieval.encode.cpu.tokenizer import Tokenizer
from mmretrieval.encode.cpu.tokenizer_export import export_tokenizer
from mmretrieval.encode.resize import fit_quickly
from mmretrieval.models.names import find_checkpoint
from mmretrieval.models.preprocess import fit_picture
from mmretrieval.models.spec import Preprocess

PICTURES = [tiny.picture(seed) for seed in range(20)]
TEXTS = [f"{'a very ' * length}{colour} Picture" for length, colour in enumerate(tiny.COLOURS)]


def precisions(cache):
    [manifest] = cache.glob("engines/*/manifest.json")
    return {tower: record and record["precision"] for tower, record in json.loads(manifest.read_text()).items()}


def vectors(model):
    return np.concatenate([model.encode_images(PICTURES), model.encode_texts(TEXTS)])


def worst_cosine(folder):
    return (vectors(load_model(folder)) * vectors(load_model(folder, exact=True))).sum(axis=1).min()


def test_each_family_runs_faithfully_in_int8(model_folder, own_cache):
    assert worst_cosine(model_folder) >= 0.997
    assert precisions(own_cache) == {"image": "int8", "text": "int8"}


def variant(folder, vision=(), text=()):
    config = {**tiny.OPEN_CLIP_CONFIG, "quick_gelu": False}
    config["vision_cfg"], config["text_cfg"] = config["vision_cfg"] | dict(vision), config["text_cfg"] | dict(text)
    return tiny.save_open_clip(folder, config=config)


@pytest.mark.parametrize(
    ("vision", "text", "expected"),
    [
        (
            {"pool_type": "avg", "no_ln_pre": True, "final_ln_after_pool": True, "image_size": 36},
            {"no_causal_mask": True, "pool_type": "last", "proj_bias": True, "norm_kwargs": {"bias": False}},
            {"image": "int8", "text": "int8"},
        ),
        ({"pool_type": "avg"}, {"pool_type": "first", "no_causal_mask": True}, {"image": "int8", "text": None}),
        ({"layers": [1, 1, 1, 1], "width": 8, "patch_size": None}, {}, {"image": None, "text": "int8"}),
    ],
    ids=["CLIPA", "misread text tower", "ResNet"],
)
def test_other_architectures_run_in_int8_or_stay_in_torch(vision, text, expected, own_cache, tmp_path):
    assert worst_cosine(variant(tmp_path / "model", vision, text)) >= 0.997
    assert precisions(own_cache) == expected


def test_huge_channels_do_not_cost_fidelity(open_clip_folder, own_cache, tmp_path):
    [file] = shutil.copytree(open_clip_folder, tmp_path / "model").glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    for block in ("visual.transformer.resblocks.0", "transformer.resblocks.0"):
        weights[f"{block}.ln_2.weight"][:2] *= 100
        weights[f"{block}.mlp.c_fc.weight"][:, :2] /= 100
    safetensors.torch.save_file(weights, file)
    assert worst_cosine(tmp_path / "model") >= 0.997
    assert precisions(own_cache) == {"image": "int8", "text": "int8"}


@pytest.mark.parametrize(("spoilt", "expected"), [("from_norm", "cautious int8"), ("from_any", "float32")])
def test_an_unfaithful_engine_steps_down(spoilt, expected, open_clip_folder, own_cache, monkeypatch):
    honest = getattr(int8.Int8Dense, spoilt)

    def faulty(dense, *inputs):
        result = honest(dense, *inputs)
        if spoilt == "from_any":
            return dense.graph("Neg", result)
        return result if dense._cautious else [dense.graph("Neg", value) for value in result]

    monkeypatch.setattr(build.Int8Dense, spoilt, faulty)
    assert worst_cosine(open_clip_folder) >= (0.9999 if expected == "float32" else 0.997)
    assert precisions(own_cache)["image"] == expected


@given(seed=st.integers(0, 1000), spread=st.floats(0, 4))
def test_weights_cannot_overflow_sixteen_bit_sums(seed, spread):
    random = np.random.default_rng(seed)
    weight = random.standard_normal((32, 8)) * np.exp(spread * random.standard_normal((32, 1)))
    rounded = np.rint(weight / int8._weight_scale(weight))
    pairs = rounded.reshape(-1, 2, 8)
    assert 255 * pairs.clip(min=0).sum(axis=1).max() <= 32767
    assert 255 * pairs.clip(max=0).sum(axis=1).min() >= -32768


def test_a_vector_does_not_depend_on_its_batch(model_folder):
    model = load_model(model_folder)
    alone = [*(model.encode_images([one]) for one in PICTURES), *(model.encode_texts([one]) for one in TEXTS)]
    np.testing.assert_allclose(np.concatenate(alone), vectors(model), atol=1e-6)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(vectors, [model] * 4):
            np.testing.assert_array_equal(found, vectors(model))
        fresh = load_model(model_folder)  # It still tokenizes each short text with a vocabulary of its own.
        found = np.concatenate(list(pool.map(lambda text: fresh.encode_texts([text]), TEXTS * 20)))
    np.testing.assert_allclose(found, np.concatenate(alone[len(PICTURES) :] * 20), atol=1e-6)


def test_a_damaged_engine_heals(siglip_folder, own_cache):
    expected = vectors(load_model(siglip_folder))

    def flip_a_byte(file):
        before, data = file.stat(), bytearray(file.read_bytes())
        data[-1] ^= 0x55
        file.write_bytes(data)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    for pattern, damage in [
        ("engines/*/image/graph.weights", flip_a_byte),
        ("engines/*/text/vocabulary.sqlite", os.unlink),
        ("engines/*/manifest.json", lambda file: file.write_text("[]")),
        ("[sf]*/*", lambda file: file.write_bytes(b"\xff\0")),
    ]:
        files = list(own_cache.glob(pattern))
        assert files
        for file in files:
            damage(file)
        np.testing.assert_array_equal(vectors(load_model(siglip_folder)), expected)


def test_a_running_model_outlives_its_cache(siglip_folder, own_cache):
    expected, model = vectors(load_model(siglip_folder)), load_model(siglip_folder)
    model.warm_up()
    shutil.rmtree(own_cache)
    np.testing.assert_allclose(vectors(model), expected, atol=1e-6)
    assert len(model.encode_texts(["long " * 100])) == 1


def test_an_unwritable_cache_is_named(open_clip_folder, own_cache):
    own_cache.write_text("a file, where not even root can make a folder")
    with pytest.raises(UserError, match="set MMRETRIEVAL_CACHE"):
        load_model(open_clip_folder)


def test_a_cached_engine_needs_neither_torch_nor_a_network(model, open_clip_folder, photos, tmp_path):
    model.warm_up()
    program = f"""
import socket, sys
sys.modules["torch"] = socket.socket.connect = None
import mmretrieval
mmretrieval.update_index({str(photos)!r}, "index", model={str(open_clip_folder)!r}, device="cpu")
index = mmretrieval.Index.open("index", device="cpu")
rows = mmretrieval.classify("photos", ["a", "b"], model=index.model)
print(len(index.search("red", image="photos/00.jpg")), len(rows))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "10 12\n", done.stderr


@pytest.fixture(scope="module")
def tokenizers(model_folder, tmp_path_factory):
    encoder, folder = find_checkpoint(model_folder).load(), tmp_path_factory.mktemp("tokenizer")
    export_tokenizer(encoder.tokenizer, encoder.context_length, folder)
    return encoder.tokenize, Tokenizer(folder), Tokenizer(folder)


WORDS = st.sampled_from(
    [*" ".join(calibration.CHECK_TEXTS).split(), "<eos>", "<end_of_text>", "&amp;", "ΟΔΟΣ", "\n", "🙂"]
)


@given(texts=st.lists(st.text(max_size=20) | st.lists(WORDS, max_size=12).map(" ".join), min_size=1, max_size=3))
def test_our_tokens_are_the_librarys(tokenizers, texts):
    library, quick, full = tokenizers
    np.testing.assert_array_equal(quick(texts), library(texts))
    np.testing.assert_array_equal(full(["long " * 100, *texts]), library(["long " * 100, *texts]))
    vars(quick).pop("_full", None)


def test_sentencepiece_tokens_are_the_librarys(tmp_path):
    texts = [text.lower() for text in calibration.CALIBRATION_TEXTS]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=str(tmp_path / "spiece"),
        vocab_size=400,
        byte_fallback=True,
        minloglevel=2,
    )
    library = transformers.SiglipTokenizer(str(tmp_path / "spiece.model"))
    export_tokenizer(library, 64, tmp_path)
    texts += [text.lower() for text in calibration.CHECK_TEXTS]
    assert Tokenizer(tmp_path)(texts).tolist() == library(texts, padding="max_length", truncation=True)["input_ids"]


def test_the_cache_drops_what_was_used_longest_ago(own_cache):
    written = []

    def use(key):
        def write(entry):
            written.append(key)
            entry.write_bytes(bytes(10))

        os.utime(
            cached("test", key, write, lambda entry: entry.resolve(strict=True), limit=25), (len(order), len(order))
        )
        order.append(key)

    order = []
    for key in "abacab":
        use(key)
    assert written == ["a", "b", "c", "b"]


def test_workers_run_only_a_little_ahead():
    taken = []
    results = map_ahead(str, (taken.append(number) or number for number in range(100)), workers=3)
    assert (next(results), len(taken)) == ("0", 6)
    assert list(results) == list(map(str, range(1, 100)))


@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.sampled_from([(32, 32, 32), (32, 32, 40), (24, 40, None)]),
    st.sampled_from(["crop", "crop", "squash", "pad"]),
    st.sampled_from([Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS]),
)
@settings(max_examples=300)
def test_quick_resizing_differs_from_pillows_only_by_rounding(size, frame, fit, resample):
    noise = Image.fromarray(np.random.default_rng(size).integers(50, 206, (*size, 3), dtype=np.uint8))
    preprocess = Preprocess(*frame[:2], fit, resample, [], [], short_side=frame[2])
    difference = fit_quickly(noise, preprocess).astype(int) - fit_picture(noise, preprocess)
    assert np.abs(difference).max() <= 2
    assert abs(difference.mean()) < 0.1


def test_cut_texts_are_counted_among_many(model_folder, caplog):
    model = load_model(model_folder, exact=True)
    texts = ["red " * (number % 40) for number in range(120)]
    model.encode_texts(texts)
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == model.caveats(texts)
    assert "of the 120 texts" in model.caveats(texts)[0]
