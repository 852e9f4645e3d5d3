import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip import build_zero_shot_classifier, create_model, get_tokenizer

from mmretrieval import (
    Classifier,
    UserError,
    classify,
    evaluate_retrieval,
    evaluate_verification,
    evaluate_zeroshot,
    load_model,
    pack,
)
from mmretrieval.encode.prompts import encode_labels, fill, make_prompts
from mmretrieval.evaluate import metrics


@given(seed=st.integers(0, 10_000), count=st.integers(1, 30))
def test_recalls_agree_with_sorting(seed, count):
    random = np.random.default_rng(seed)
    owners = np.repeat(np.arange(count), random.integers(1, 6, count))
    images = random.standard_normal((count, 8))
    texts = images[owners] + 2 * random.standard_normal((len(owners), 8))
    scores, positives = texts @ images.T, owners[:, None] == np.arange(count)
    expected = {
        f"{task}_retrieval_recall@{k}": np.take_along_axis(hits, np.argsort(-rows), 1)[:, :k].any(1).mean()
        for task, rows, hits in (("image", scores, positives), ("text", scores.T, positives.T))
        for k in (1, 5, 10)
    }
    assert metrics.retrieval_recalls(images, texts, owners) == pytest.approx(expected)


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_collapsed_model_scores_as_chance(value, monkeypatch):
    monkeypatch.setattr(metrics, "_SCORES_AT_ONCE", 70)
    same = np.full((20, 4), value)
    assert metrics.retrieval_recalls(same, same, np.arange(20))["image_retrieval_recall@5"] == 5 / 20


def test_classification_scores_by_hand():
    classes = np.eye(7)
    images = np.array([classes[0], classes[0], classes[0], classes[0] + classes[1] / 2, 1 - classes[6]])
    scores = metrics.classification_scores(images, classes, np.array([0, 0, 0, 1, 6]))
    assert scores == pytest.approx({"acc1": 3 / 5, "acc5": 4 / 5, "mean_per_class_recall": 1 / 3})


def test_prompt_ensembles_are_open_clips(open_clip_folder):
    name, labels, templates = f"local-dir:{open_clip_folder}", ["cat", "red dog"], ["a {}", "the {} at night"]
    expected = build_zero_shot_classifier(create_model(name).eval(), get_tokenizer(name), labels, templates)
    found = encode_labels(load_model(open_clip_folder, exact=True), labels, ["a {c}", "the {} at night"])
    np.testing.assert_allclose(found, expected.T, atol=1e-5)


def test_labels_stay_text_in_templates():
    assert fill("{x} a {c}, {}", r"{0.__class__} \1") == r"{x} a {0.__class__} \1, {0.__class__} \1"
    with pytest.raises(UserError, match="no place for the label"):
        fill("a photo", "cat")


@pytest.mark.parametrize(
    ("labels", "prompts"),
    [
        (["cat", "sea lion", "photo of a dog"], ["a photo of a cat.", "a photo of a sea lion.", "photo of a dog"]),
        (["a sleeping cat", "Dogs playing in deep snow", "owl"], None),
        (["一张猫的照片", "一张狗的照片"], None),
    ],
)
def test_whole_prompts_get_no_template(labels, prompts):
    assert make_prompts(labels, None) == (prompts or labels)


def test_probabilities_use_the_models_temperature(model, photos):
    rows = classify(photos, ["red", "green", "blue", "red"], model=model, top=5)
    texts = model.encode_texts([f"a photo of a {colour}." for colour in ("red", "green", "blue")])
    cosines = torch.from_numpy(model.encode_images(sorted(photos.iterdir())) @ texts.T).sort(descending=True).values
    guesses = [[row, *row.runners_up] for row in rows]
    np.testing.assert_allclose([[guess.cosine for guess in row] for row in guesses], cosines, atol=1e-5)
    np.testing.assert_allclose(
        [[guess.score for guess in row] for row in guesses], (cosines / 0.07).softmax(1), atol=1e-4
    )


def test_zeroshot_matches_labels_by_name_or_number(model, photos, tmp_path):
    labels = list(tiny.COLOURS)
    files = sorted(photos.iterdir())
    for number, (file, [guess]) in enumerate(
        zip(files, Classifier(labels, model=model).predict(files, 1), strict=True)
    ):
        label = guess.label if number >= 3 else labels[labels.index(guess.label) - 1]
        (photos / label.title()).mkdir(exist_ok=True)
        file.rename(photos / label.title() / file.name)
    pack(photos, tmp_path / "shards")
    for source in (photos, tmp_path / "shards"):
        assert evaluate_zeroshot(source, labels[::-1], model=model)["acc1"] == 9 / 12

    numbered = tiny.write_colour_shard(tmp_path / "numbered.tar", 8)
    right = [row.label == label for row, label in zip(classify(numbered, labels, model=model), labels, strict=True)]
    assert evaluate_zeroshot(numbered, labels, model=model)["acc1"] == np.mean(right)
    with pytest.raises(UserError, match="has class 7"):
        evaluate_zeroshot(numbered, labels[:7], model=model)
    with pytest.raises(UserError, match="not in the list"):
        evaluate_zeroshot(photos, ["cat", "dog"], model=model)


def test_retrieval_keeps_captions_with_their_pictures_past_a_bad_one(model, photos, caplog):
    files = sorted(photos.iterdir())
    captions = [[f"number {number}", *["again"] * (number % 2)] for number in range(12)]
    for file, lines in zip(files, captions, strict=True):
        file.with_suffix(".txt").write_text("\n".join(lines))
    files[0].write_bytes(b"broken")
    texts = model.encode_texts([line for lines in captions[1:] for line in lines])
    owners = np.repeat(np.arange(11), list(map(len, captions[1:])))
    assert evaluate_retrieval(photos, model=model) == metrics.retrieval_recalls(
        model.encode_images(files[1:]), texts, owners
    )
    assert "00.jpg: it is not a picture" in caplog.text


def test_evaluation_needs_its_fields(model, photos):
    with pytest.raises(UserError, match="needs captions"):
        evaluate_retrieval(photos, model=model)
    with pytest.raises(UserError, match="needs labels"):
        evaluate_zeroshot(photos, ["a", "b"], model=model)


def test_pairs_take_answers_as_pandas_writes_them_and_name_a_wrong_one(model, photos):
    table = photos / "pairs.csv"
    rows = [f"{number:02d},{number + number % 2:02d},{1.0 - number % 2}" for number in range(10)]
    table.write_text("\n".join(["first,second,same", *rows]))
    assert evaluate_verification(photos, table, model=model)["auc"] == 1
    table.write_text("first,second,same\n00,01,maybe")
    with pytest.raises(UserError, match=r"Row 1 .*'maybe'"):
        evaluate_verification(photos, table, model=model)
