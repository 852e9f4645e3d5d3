"""Telling identities apart: the metrics, the batches, whole runs, and the models that they leave."""

import json
import math
import tarfile
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import islice
from random import Random
from unittest import mock

import numpy as np
import open_clip
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from sklearn.metrics import roc_auc_score, roc_curve

import mmretrieval
from mmretrieval import Index, UserError, load_model, train_model
from mmretrieval.data.sample import Location, Sample, Skips
from mmretrieval.evaluate import metrics
from mmretrieval.models.additions import Additions
from mmretrieval.train import candidates, survey
from mmretrieval.train.corpus import Corpus
from mmretrieval.train.examples import Loader
from mmretrieval.train.folder import RunFolder
from mmretrieval.train.identities import IdentityStream, hold_out_identities
from mmretrieval.train.recipe import load_recipe
from mmretrieval.train.twins import Twin, turn_hue, twin_of
from mmretrieval.train.watch import PATIENCE, Watch

QUICK = {"batch_size": 16, "max_steps": 12, "val_every": 12, "lr": 1e-3, "precision": "fp32", "device": "cpu"}


def clustered(seed, count, identities):
    random = np.random.default_rng(seed)
    ids = np.r_[0, 0, 1, random.integers(0, identities, count)]
    vectors = random.standard_normal((identities, 6))[ids] + random.standard_normal((len(ids), 6))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), ids


@given(st.integers(0, 10_000), st.integers(0, 40), st.integers(2, 12))
def test_identity_scores_are_pytorch_metric_learnings(seed, count, identities):
    vectors, ids = clustered(seed, count, identities)
    names = ("precision_at_1", "mean_average_precision_at_r")
    calculator = AccuracyCalculator(names, k="max_bin_count", knn_func=CustomKNN(CosineSimilarity()))
    expected = calculator.get_accuracy(torch.from_numpy(vectors), torch.from_numpy(ids))
    with mock.patch.object(metrics, "_SCORES_AT_ONCE", 100):
        found = metrics.identity_scores(vectors, ids)
    assert [found["precision@1"], found["map@r"]] == pytest.approx([expected[name] for name in names])
    assert found["precision@1"] == found["recall@1"] <= found["recall@5"] <= found["recall@10"]


@pytest.mark.parametrize("digits", [1, 3])
def test_verification_scores_agree_with_scikit_learn(digits):
    same = np.arange(200) < 90
    cosines = (same / 4 + np.random.default_rng(0).normal(0, 0.15, 200)).round(digits)
    found = metrics.verification_scores(cosines, same)
    false_rate, true_rate, _ = roc_curve(same, cosines, drop_intermediate=False)
    assert found["auc"] == pytest.approx(roc_auc_score(same, cosines))
    assert found["tar@far=0.01"] == pytest.approx(true_rate[false_rate <= 0.01].max())
    best = max(((cosines >= threshold) == same).mean() for threshold in cosines)
    assert best - 0.1 < found["accuracy"] <= best + 0.011


def test_a_fold_is_judged_by_the_others_threshold():
    same = np.arange(40) >= 20
    cosines = same + np.where(np.arange(40) % 10 == 0, 5.0, 0)  # One fold lies apart, and alone would be perfect.
    assert metrics.verification_scores(cosines, same)["accuracy"] == pytest.approx(0.95)


def test_the_threshold_has_the_best_balanced_accuracy():
    vectors, ids = clustered(0, 60, 5)
    pairs = np.triu_indices(len(ids), 1)
    cosines, same = (vectors @ vectors.T)[pairs], (ids[:, None] == ids)[pairs]
    false_rate, true_rate, _ = roc_curve(same, cosines)
    accepted = cosines >= metrics.identity_threshold(vectors, ids)
    assert accepted[same].mean() - accepted[~same].mean() == pytest.approx((true_rate - false_rate).max(), abs=2e-3)


def test_a_fitted_head_ignores_what_varies_within_identities():
    torch.manual_seed(0)
    ids = torch.arange(400) // 10
    vectors = torch.randn(40, 16)[ids] + torch.randn(400, 16) * torch.tensor([8.0] * 2 + [0.3] * 14)
    vectors = torch.nn.functional.normalize(vectors)
    head = Additions(survey.fit_head(vectors[:300], ids[:300], 12, 0.3).numpy(), answers_text=False)
    unseen = vectors[300:].numpy()
    before, after = (metrics.identity_scores(one, ids[300:].numpy()) for one in (unseen, head.finish_images(unseen)))
    assert after["map@r"] > before["map@r"] + 0.2


def samples_of(sizes):
    return [Sample(f"{n}/{k}", Location(""), label=f"p{n}") for n, size in enumerate(sizes) for k in range(size)]


def stream_of(samples, **options):
    return IdentityStream([Corpus.of(samples)], [1], 0, Skips(), **options)


@given(st.lists(st.integers(3, 9), min_size=4, max_size=12), st.integers(0, 30))
def test_batches_hold_p_identities_with_k_pictures_and_resume_anywhere(sizes, cut):
    stream = stream_of(samples_of([*sizes, 1, 1]), batch_size=12, per_identity=3)
    draws = list(islice(stream.draws(), 48))
    for start in range(0, 48, 12):
        batch = [draw.sample for draw in draws[start : start + 12]]
        assert list(Counter(sample.label for sample in batch).values()) == [3] * 4
        assert len({sample.path for sample in batch}) == 12
    assert list(islice(stream.draws(draws[cut].position), 47 - cut)) == draws[cut + 1 :]


def test_offline_mining_puts_confusable_identities_in_one_batch():
    twins = torch.eye(10).repeat_interleave(2, dim=0)
    neighbours = survey.nearest_others(twins, 1).tolist()
    assert neighbours == [[number ^ 1] for number in range(20)]
    stream = stream_of(samples_of([2] * 20), batch_size=8, per_identity=2, neighbours=neighbours)
    numbers = {pictures[0].label: number for number, pictures in enumerate(stream.identities.values())}
    drawn = [numbers[draw.sample.label] for draw in islice(stream.draws(), 80)]
    assert all({number ^ 1 for number in drawn[at : at + 8]} == set(drawn[at : at + 8]) for at in range(0, 80, 8))


def test_a_twin_comes_beside_its_original():
    stream = stream_of(samples_of([4] * 10), batch_size=12, per_identity=3, twins=1)
    drawn = [draw.sample for draw in islice(stream.draws(), 60)]
    assert [sample.label for sample in drawn[::6]] == [twin.label for twin in drawn[3::6]]
    assert list(Counter(sample.turn for sample in drawn if isinstance(sample, Twin)).values()) == [3] * 10


@pytest.mark.parametrize("colour, is_new", [("red", True), ("grey", False)])
def test_a_twin_is_another_identity_only_if_it_looks_different(tmp_path, model, colour, is_new):
    tiny.Image.new("RGB", (32, 32), colour).save(tmp_path / "a.png")
    sample = Sample("a.png", Location(str(tmp_path / "a.png")), label="a")
    load = Loader(load_recipe(pairs="labels"), model.spec.preprocess)
    original, twin = (load((one, "")) for one in (sample, *twin_of([sample], Random(0))))
    assert (twin.group != original.group) == (twin.pixels != original.pixels).any() == is_new


@given(st.tuples(*[st.integers(90, 165)] * 3))
def test_a_third_of_a_turn_swaps_the_channels_and_grey_stays_grey(colour):
    red, green, blue = colour
    assert turn_hue(tiny.Image.new("RGB", (1, 1), colour), 120).getpixel((0, 0)) == (blue, red, green)
    assert turn_hue(tiny.Image.new("RGB", (1, 1), (red,) * 3), blue).getpixel((0, 0)) == (red,) * 3


@given(st.lists(st.integers(2, 5), min_size=4, max_size=40), st.integers())
def test_held_out_identities_are_whole_and_leave_enough(sizes, seed):
    samples = samples_of([*sizes, 1])
    held = hold_out_identities(samples, 0.1, 1000, seed)
    kept = {sample.label for sample in samples if sample not in held}
    assert not kept & {sample.label for sample in held}
    assert 2 <= len({sample.label for sample in held}) <= len(sizes) - 2


def test_a_collapse_is_named_with_its_likely_cause():
    for settings, cause in (({"miner": "batch-hard"}, "hardest triplets"), ({"lr": 0.1}, "learning rate")):
        watch, recipe = Watch(), load_recipe(loss="triplet", **settings)
        spreads = [0.5, 0.01, 0.2, *[0.01] * PATIENCE]
        *early, last = (watch.trouble({"spread": spread}, recipe) for spread in spreads)
        assert not any(early)
        assert "collapsed" in last[0]
        assert cause in last[0]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """An identity is a mix of red and green, under a blue that says nothing. Its label is in the JSON and in `cls`."""
    members, random = {}, np.random.default_rng(0)
    for number in random.permutation(96):
        person, tint = divmod(number, 4)
        colour = (70 + 20 * (person % 6), 70 + 30 * (person // 6), int(random.integers(256)))
        members[f"{person}_{tint}.png"] = tiny.encoded(tiny.Image.new("RGB", (32, 32), colour), "PNG")
        members[f"{person}_{tint}.cls"] = str(person)
        members[f"{person}_{tint}.json"] = json.dumps({"Who": f"person {person}", "shelf": "AB"[person % 2]})
    return tiny.write_tar(tmp_path_factory.mktemp("data") / "people.tar", members)


@pytest.fixture
def train(shard, open_clip_folder, tmp_path):
    def train(out="run", data=shard, **settings):
        return train_model(data, tmp_path / out, **{"model": str(open_clip_folder), **QUICK, **settings})

    return train


def test_tuning_on_labels_improves_unseen_identities_and_text_still_works(train, shard, siglip_folder, tmp_path):
    margins = {"margins": {"A": 0.4}, "category_field": "shelf"}
    report = train(model=str(siglip_folder), loss="triplet", label_field="who", projection=8, **margins)
    assert report.after["map@r"] > report.before["map@r"] + 0.05
    lines = RunFolder(tmp_path / "run").metrics()
    assert all(0 <= line["active_triplets"] <= 1 and line["spread"] > 0 for line in lines)
    assert all(0.19 < line["margin"] < 0.41 for line in lines)
    assert len({line["margin"] for line in lines}) > 1
    assert "Share of active triplets" in report.report.read_text()

    tuned, pictures = load_model(report.model, exact=True), [tiny.picture(seed) for seed in range(5)]
    encoder = tuned.checkpoint.load()
    towers = mmretrieval.Model.from_encoder(encoder, exact=True)
    logits = [m.spec.logit_scale * m.encode_images(pictures) @ m.encode_texts(["red"]).T for m in (tuned, towers)]
    np.testing.assert_allclose(*logits, atol=1e-3)
    assert tuned.encode_images(pictures).shape == (5, tuned.dimension) == (5, 64 + 8)


def test_the_blend_retreats_until_the_tower_agrees_with_its_start(train, caplog, monkeypatch):
    caplog.set_level("INFO", "mmretrieval")
    monkeypatch.setattr(candidates, "LEAST_AGREEMENT", 0.99)
    train(loss="triplet", lr=3e-3, max_steps=4, projection=0)
    assert "So that text still finds pictures, the model keeps" in caplog.text


def test_a_face_model_verifies_searches_by_picture_and_refuses_text(train, shard, open_clip_folder, tmp_path, run):
    settings = {"projection": 16, "shrinkage": 0.3, "mine_epochs": 1, "class_warmup": 2, "class_weight": 0.1}
    report = train(recipe="triplet-faces-quick", **settings)  # These identities are colours, which jitter would blur.
    one, twin, other = files = [tmp_path / f"{name}.png" for name in ("3_0", "3_1", "20_0")]
    with tarfile.open(shard) as tar:
        for file in files:
            file.write_bytes(tar.extractfile(file.name).read())
    assert run("verify", one, twin, "--model", report.model).out.startswith("same (score")
    assert not json.loads(run("verify", one, other, "--model", report.model, "--json").out)["same"]
    assert "has no threshold" in run("verify", one, twin, "--model", open_clip_folder).err

    rows = [f"{n}_0;{n + 1 - same}_1.png;{same}" for same in (1, 0) for n in range(20)]
    (tmp_path / "pairs.csv").write_text("\n".join(["Pairs to check", "First;Second;Same", *rows]))
    scores = run("eval", "verification", shard, "--pairs", tmp_path / "pairs.csv", "--model", report.model, "--json")
    assert json.loads(scores.out)["auc"] > 0.65
    scores = run("eval", "identity", shard, "--label-field", "who", "--model", report.model, "--json")
    assert json.loads(scores.out)["precision@1"] > 0.2

    mmretrieval.update_index(shard, tmp_path / "index", model=report.model)
    with Index.open(tmp_path / "index") as index:
        assert index.model.dimension == 16
        assert index.search(image=one, top=1)[0].label == "3"
        with pytest.raises(UserError, match="no longer understands text"):
            index.search("a face")
    assert "no longer understands text" in run("classify", one, "--labels", "a,b", "--model", report.model).err


def test_a_reshaped_model_loads_in_open_clip_and_can_be_tuned_again(train, tmp_path):
    config = tiny.OPEN_CLIP_CONFIG | {"vision_cfg": tiny.OPEN_CLIP_CONFIG["vision_cfg"] | {"image_size": 48}}
    faces = partial(train, recipe="triplet-faces-quick", shrinkage=0.3, image_size=36)
    start = str(tiny.save_open_clip(tmp_path / "start", config=config))
    reshaped = faces("reshaped", model=start)
    assert reshaped.before == faces("plain", model=start, pool_patches=False, image_size=0).before
    again = faces("again", model=str(reshaped.model), projection=0, lr=0)
    assert again.best_step
    assert again.before == again.after == pytest.approx(reshaped.after)
    for model in (reshaped.model, again.model):
        network, transform = open_clip.create_model_from_pretrained(f"local-dir:{model}")
        assert (network.visual.pool_type, network.visual.transformer.layers) == ("avg", 1)
        assert tuple(network.visual.image_size) == transform(tiny.picture(0)).shape[1:] == (32, 32)
    with pytest.raises(UserError, match="break text search"):
        faces("texts", keep_text=True)


@pytest.mark.parametrize("recipe", ["triplet-products", "triplet-faces"])
def test_the_long_recipes_run_on_every_kind_of_model(train, model_folder, recipe):
    report = train(recipe=recipe, model=str(model_folder), max_steps=2)
    assert all(math.isfinite(line["class_loss"]) for line in RunFolder(report.model.parent).metrics())
    assert report.answers_text == (recipe == "triplet-products" or not report.best_step)


@pytest.mark.parametrize("recipe", ["simclr", "moco"])
def test_views_need_neither_labels_nor_captions(train, tmp_path, recipe):
    members = {f"{seed}.jpg": tiny.encoded(tiny.picture(seed)) for seed in range(80)}
    report = train(data=tiny.write_tar(tmp_path / "bare.tar", members), recipe=recipe, max_steps=20, val_every=20)
    losses = [line["loss"] for line in RunFolder(tmp_path / "run").metrics()]
    assert report.steps == len(losses) == 20
    assert report.best_step == 20
    assert recipe == "moco" or np.mean(losses[-5:]) < np.mean(losses[:5])  # MoCo's loss rises as its queue fills.


def test_texts_learn_to_find_their_pictures_other_captions(train, tmp_path):
    members = {f"{seed}.jpg": tiny.encoded(tiny.picture(seed)) for seed in range(48)}
    words = [*tiny.COLOURS, "dog", "cat", "sea", "car"]
    for seed in range(48):
        subject = f"{words[seed % 12]} {words[seed // 12]}"
        members[f"{seed}.txt"] = f"{subject} seen from very far away\nlook, it is {subject}"
    report = train(data=tiny.write_tar(tmp_path / "texts.tar", members), recipe="text-matching", lr=3e-3)
    assert report.after["map@r"] > report.before["map@r"]
    assert "image_retrieval_recall@1" in report.after


def test_ready_made_triplets_are_found_in_a_table_and_learned(train, tmp_path):
    rows, colours = ["Query\tquery_image\tGood\tBad", "no pictures\t\t\t"], list(tiny.COLOURS)[:4]
    for number in range(48):
        tiny.picture(number, colour=colours[number % 4]).save(tmp_path / f"{number}.jpg")
        query = f"{colours[number % 4]}\t" if number % 3 else f"\t{(number + 4) % 48}.jpg"
        rows.append(f"{query}\t{number}.jpg\t{(number + 1 + number // 4 % 3) % 48}.jpg")
    (tmp_path / "triplets.tsv").write_text("\n".join(rows))
    report = train(data=tmp_path / "triplets.tsv", max_steps=24, val_every=24, blend=1.0)
    assert report.before["triplet_accuracy"] < report.after["triplet_accuracy"] == 1
    assert list(report.skipped) == [f"{tmp_path}/triplets.tsv/row 1"]


def test_data_without_identities_is_refused_before_anything_is_written(train, tmp_path, shard):
    def labelled(*labels):
        members = {f"{n}.jpg": tiny.encoded(tiny.picture(n)) for n in range(len(labels))}
        members |= {f"{n}.cls": label for n, label in enumerate(labels) if label}
        return tiny.write_tar(tmp_path / f"{len(labels)}.tar", members)

    for data, settings, message in (
        (labelled("a", "a", "a"), {}, "only one identity, 'a'"),
        (labelled("a", "b", "c", "d"), {}, "No identity has more than one picture"),
        (labelled("", ""), {}, "needs labels"),
        (labelled("a", "a", "b", "b", "c"), {}, "needs four identities"),
        (shard, {"label_field": "name"}, "no field or column 'name'; its fields are: Who, shelf"),
        (shard, {"margins": {"C": 0.3}, "category_field": "shelf"}, "margin for 'C', which is no sample's shelf"),
    ):
        with pytest.raises(UserError, match=message):
            train(data=data, loss="triplet", **settings)
    assert not (tmp_path / "run").exists()


def test_side_files_are_versioned_and_their_damage_is_named(tmp_path):
    additions = Additions(np.ones((2, 5), np.float32), answers_text=False)
    replace(additions, threshold=0.5).write(tmp_path)
    assert (Additions.read(tmp_path).threshold, Additions.read(tmp_path).head.shape) == (0.5, (2, 5))
    (tmp_path / "mmretrieval_head.npy").unlink()
    with pytest.raises(UserError, match="damaged"):
        Additions.read(tmp_path)
    (tmp_path / "mmretrieval.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer mmretrieval"):
        Additions.read(tmp_path)
