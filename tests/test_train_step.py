"""One step: its gradients, which weights it moves, and how they reach the saved model."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from bench import Bench
from hypothesis import given
from hypothesis import strategies as st

from mmretrieval.data.sample import Skips
from mmretrieval.data.sources import read_samples
from mmretrieval.models.names import find_checkpoint
from mmretrieval.train import lean_clip, memory
from mmretrieval.train.candidates import load_start
from mmretrieval.train.examples import fixed_example
from mmretrieval.train.feed import portable_tokenizer
from mmretrieval.train.memo import Memo, frozen_depth
from mmretrieval.train.objective import objective
from mmretrieval.train.pairs import Features
from mmretrieval.train.recipe import load_recipe
from mmretrieval.train.step import learning_rate, seed_torch
from mmretrieval.train.tuning import blend_into, towers_of


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return read_samples(tiny.write_colour_shard(tmp_path_factory.mktemp("data") / "colours.tar", 11), Skips())


@pytest.fixture
def make(samples):
    return lambda folder, **settings: Bench(folder, samples, **settings)


def take_gradients(module):
    gradients = {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
    module.zero_grad()
    return gradients


def assert_close(ours, reference):
    torch.testing.assert_close(ours, reference, rtol=1e-3, atol=1e-4)


def assert_caching_is_exact(bench):
    cached_loss, cached = bench.backward(), take_gradients(bench.pairs)
    whole = objective(bench.pairs(bench.whole), bench.learner.recipe, 1, 10, None)["loss"]
    whole.backward()
    assert cached_loss == pytest.approx(whole.item(), rel=1e-4)
    assert cached_loss > 0
    assert_close(cached, take_gradients(bench.pairs))
    assert len(cached) == len(bench.learner.weights)  # DDP stumbles over a weight with no gradient.


@pytest.mark.parametrize("loss", ["infonce", "sigmoid"])
def test_cached_gradients_are_those_of_one_large_batch(make, model_folder, loss):
    assert_caching_is_exact(make(model_folder, loss=loss, micro_batch=4))


@pytest.mark.parametrize("pairs", ["captions", "labels", "views", "texts"])
def test_triplets_are_mined_across_micro_batches(make, clip_folder, pairs):
    extra = {"class_weight": 0.5} if pairs == "labels" else {}
    assert_caching_is_exact(make(clip_folder, loss="triplet", pairs=pairs, miner="batch-hard", micro_batch=4, **extra))


def test_frozen_blocks_run_once_for_a_picture(make, model_folder, tmp_path):
    bench, calls = make(model_folder, top_blocks=1, micro_batch=4), []
    loss, gradients = bench.backward(), take_gradients(bench.pairs)
    encoder = bench.pairs.encoder
    norm = next(part for part in towers_of(encoder)[0].blocks[0].modules() if isinstance(part, torch.nn.LayerNorm))
    norm.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    memo = Memo(tmp_path / "memo", frozen_depth(encoder))
    memo.attach(encoder)
    for _ in range(2):
        assert bench.backward() == pytest.approx(loss)
        assert_close(take_gradients(bench.pairs), gradients)
    memo.close()
    assert sum(calls) == len(bench.examples)


def test_the_momentum_copy_trails_the_model_and_fills_the_queue(make, clip_folder):
    bench = make(clip_folder, pairs="views", queue_size=30, momentum=0.75)
    name = "encoder.network.visual_projection.weight"
    before, views = bench.pairs.get_parameter(name).clone(), bench.pairs(bench.whole).images
    bench.step()
    state = bench.learner.state()
    assert_close(state[f"{name}/momentum"], before.lerp(state[name], 0.25))
    assert not state[name].allclose(before)
    bench.step(2)
    assert_close(bench.learner.state()["queue/vectors"][22:], views[:8])


def test_workers_tokenize_as_the_model_does(make, model_folder, samples):
    bench = make(model_folder)
    tokenizer = portable_tokenizer(find_checkpoint(model_folder), bench.pairs.encoder)
    examples = [fixed_example(replace(bench.feed.loader, tokenizer=tokenizer), sample) for sample in samples]
    assert examples[0].tokens is not None
    assert_close(bench.feed.collate(examples), bench.whole)


def test_dropout_is_the_same_in_both_passes(make, clip_folder, tmp_path):
    folder = shutil.copytree(clip_folder, tmp_path / "dropping")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["attention_dropout"] = 0.5
    (folder / "config.json").write_text(json.dumps(config))
    bench, parts = make(folder, patch_dropout=0.5, micro_batch=4), []
    first_loss, cached = bench.backward(), take_gradients(bench.pairs)
    for number, chunk in enumerate(bench.chunks):
        seed_torch(0, 1, 0, number)
        parts.append(bench.pairs(chunk))
    objective(Features(*map(torch.cat, zip(*parts, strict=True))), load_recipe(), 1, 1, None)["loss"].backward()
    assert_close(cached, take_gradients(bench.pairs))
    assert bench.backward(2) != pytest.approx(first_loss)


@pytest.mark.parametrize("quick_gelu, pool", [(True, "tok"), (False, "tok"), (True, "avg")])
def test_the_lean_model_has_open_clips_vectors_and_gradients(tmp_path, monkeypatch, quick_gelu, pool):
    monkeypatch.setattr(lean_clip, "ROW_LENGTH", 16)
    config = {**tiny.OPEN_CLIP_CONFIG, "quick_gelu": quick_gelu}
    config["vision_cfg"] = config["vision_cfg"] | {"pool_type": pool}
    checkpoint = find_checkpoint(tiny.save_open_clip(tmp_path / "model", config=config))
    lean, stock = load_start(checkpoint).encoder, checkpoint.load().network
    assert isinstance(lean, lean_clip.LeanClip)
    pixels = torch.randn(5, 3, 32, 32)
    tokens = torch.from_numpy(lean.tokenize(["", "a red bus", "long " * 40, "wow!", "two dogs on a beach"]))
    ours = torch.cat([lean.image_features(pixels), lean.text_features(tokens)])
    reference = torch.cat([stock.encode_image(pixels), stock.encode_text(tokens)])
    assert_close(ours, reference)
    (ours.sin().sum() + reference.sin().sum()).backward()
    assert_close(take_gradients(lean.network), take_gradients(stock))


@given(st.lists(st.integers(1, 150), min_size=1, max_size=30))
def test_packing_keeps_each_caption_whole_and_in_one_row(lengths):
    captions, places, ends = lean_clip.pack(lengths)
    for caption, length in enumerate(lengths):
        own = captions == caption
        assert own.any(dim=1).sum() == 1
        assert places[own].tolist() == list(range(length))
        assert own.flatten().nonzero().max() == ends[caption]


def moved_by_a_step(make, folder, **settings):
    """The names of the saved weights that change. On the way: the saved model gives the trained model's vectors."""
    bench = make(folder, micro_batch=6, **settings)
    bench.step(1, 1e-3)
    saved = find_checkpoint(folder).load()
    before = {name: weight.clone() for name, weight in saved.network.state_dict().items()}
    blend_into(saved, bench.learner.tuned(), 1.0)
    batch = bench.whole
    assert_close((saved.encode_pixels(batch.pixels), saved.encode_tokens(batch.tokens)), bench.pairs(batch)[:2])
    return {name for name, weight in saved.network.state_dict().items() if not weight.equal(before[name])}


def test_each_recipe_moves_just_its_own_weights(make, model_folder):
    def moved(**settings):
        return moved_by_a_step(make, model_folder, **settings) - {"logit_scale"}

    image, text = moved(lock_text=True), moved(lock_image=True)
    assert all(name.startswith(("visual", "vision")) for name in image)
    assert not any(name.startswith(("visual", "vision")) for name in text)
    assert all(any("embedding" in name for name in tower) for tower in (image, text))

    stem = ("embedding", "conv1", "ln_pre", "pre_layrnorm")
    top = moved(top_blocks=1)
    assert top == {name for name in image | text if ".0." not in name and not any(part in name for part in stem)}
    assert moved(top_blocks=1, lora_rank=2) == {
        name for name in top if ".1." in name and name.endswith("weight") and "norm" not in name and "ln_" not in name
    }


def test_a_blend_lies_on_the_line_from_the_start_to_the_tuned_weights(clip_folder):
    start = find_checkpoint(clip_folder).load()
    name, before = "network.text_projection.weight", start.network.text_projection.weight.clone()
    blend_into(start, {name: before + 4}, 0.25)
    assert_close(start.get_parameter(name), before + 1)


def test_the_temperature_is_limited_but_siglips_is_not_cut(make, clip_folder, siglip_folder):
    for folder, limit in ((clip_folder, 100.0), (siglip_folder, 112.17)):
        bench = make(folder)
        bench.pairs.encoder.logit_scale.data.fill_(6)
        bench.step(1, 0.0)
        assert bench.pairs.encoder.logit_scale.exp().item() == pytest.approx(limit, rel=1e-3)


def test_a_borrowed_sigmoid_bias_starts_near_its_best(make, clip_folder):
    bench = make(clip_folder, loss="sigmoid")
    bench.backward()
    assert abs(bench.pairs.spare_bias.grad.item()) < 0.1


@pytest.mark.parametrize("precision", ["amp_bf16", "amp"])
def test_mixed_precision_takes_nearly_the_same_step(make, open_clip_folder, precision):
    full, half = (make(open_clip_folder, precision=kind, micro_batch=6) for kind in ("fp32", precision))
    expected, found = full.step(1, 1e-4), half.step(1, 1e-4)
    assert found != expected
    assert found == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_compiled_blocks_give_the_same_gradients(make, open_clip_folder, precision):
    plain, compiled = (make(open_clip_folder, compile=flag, precision=precision) for flag in (False, True))
    graphs = []

    def backend(graph, _inputs):  # Generating code would take minutes, and is torch's affair.
        graphs.append(graph)
        return graph.forward

    with torch.compiler.set_stance(force_backend=backend):
        assert compiled.backward() == pytest.approx(plain.backward())
    assert graphs
    assert_close(take_gradients(compiled.pairs), take_gradients(plain.pairs))


def test_a_step_that_is_not_finite_changes_nothing(make, clip_folder):
    bench = make(clip_folder)
    bench.step(1, 1e-3)
    before = {name: tensor.clone() for name, tensor in bench.learner.state().items()}
    bench.learner.weights[3].register_hook(lambda gradient: gradient * torch.inf)
    assert bench.step(2, 1e-3)["skipped"]
    torch.testing.assert_close(bench.learner.state(), before, rtol=0, atol=0)


def test_the_micro_batch_is_the_batch_if_that_fits_and_otherwise_does_not_grow_with_it(make, clip_folder, monkeypatch):
    monkeypatch.setattr(memory, "CPU_BUDGET", 20 << 20)
    small, large, huge = (make(clip_folder, batch_size=size).learner.micro_batch for size in (8, 4096, 65536))
    assert small == 8
    assert 1 < large == huge < 100


@given(st.integers(1, 3000), st.none() | st.integers(0, 50))
def test_the_rate_rises_to_its_peak_and_falls_but_is_never_zero(steps, warmup):
    recipe = load_recipe(lr=1.0, warmup=warmup)
    rates = [learning_rate(step, steps, recipe) for step in range(1, steps + 1)]
    peak = rates.index(max(rates))
    assert rates[: peak + 1] == sorted(rates[: peak + 1])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert min(rates) > 0
    assert max(rates) == 1 or warmup > steps
