"""The losses against open_clip's and pytorch-metric-learning's, and against their definitions written out."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss, SigLipLoss
from pytorch_metric_learning import distances, losses, miners
from torch.nn.functional import logsigmoid, normalize

from mmretrieval.train import comparisons
from mmretrieval.train.objective import objective
from mmretrieval.train.pairs import Features
from mmretrieval.train.recipe import Recipe

# Each picture is its id and its captions' ids, drawn from so few that copies are common.
batches = st.lists(
    st.tuples(st.integers(0, 5), st.lists(st.integers(0, 9), min_size=1, max_size=3)), min_size=1, max_size=6
)
labellings = st.lists(st.integers(0, 4), min_size=1, max_size=14)
DISTANCES = {
    "squared": distances.LpDistance(power=2, normalize_embeddings=False),
    "euclidean": distances.LpDistance(normalize_embeddings=False),
    "cosine": distances.DotProductSimilarity(normalize_embeddings=False),
}


def features_of(batch, groups=None, pictures=None, margin=0.2):
    torch.manual_seed(len(batch))
    text_ids = torch.tensor([caption for _, captions in batch for caption in captions], dtype=torch.int64)
    text_counts, image_ids = torch.tensor([(len(captions), picture) for picture, captions in batch]).T
    image_counts = torch.tensor(pictures or [1] * len(batch))
    image_ids = image_ids.repeat_interleave(image_counts)
    images, texts = (torch.randn(len(ids), 8, dtype=torch.float64).requires_grad_() for ids in (image_ids, text_ids))
    scale, bias = (torch.tensor([value], dtype=torch.float64, requires_grad=True) for value in (30.0, -4.0))
    groups = torch.tensor(groups or range(len(batch)))
    margins = torch.tensor(margin, dtype=torch.float64).expand(len(batch))
    fields = image_ids, text_ids, image_counts, text_counts, groups, margins, torch.empty(0), scale, bias
    return Features(normalize(images), normalize(texts), *fields), (images, texts, scale, bias)


def labelled(labels, **options):
    return features_of([(number, []) for number in range(len(labels))], labels, **options)


def figures(features, step=1, steps=1, keys=None, **recipe):
    return objective(features, Recipe(**recipe), step, steps, keys)


def loss_of(features, **recipe):
    return figures(features, **recipe)["loss"]


def assert_same_with_gradients(ours, reference, leaves):
    def with_gradients(loss):
        return loss, *torch.autograd.grad(loss, leaves, materialize_grads=True, retain_graph=True)

    torch.testing.assert_close(with_gradients(ours), with_gradients(reference), check_dtype=False, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scores_at_once", [1, 40, 1 << 22])
def test_distinct_pairs_give_open_clips_losses_in_chunks_of_any_size(monkeypatch, scores_at_once):
    monkeypatch.setattr(comparisons, "SCORES_AT_ONCE", scores_at_once)
    features, leaves = features_of([(number, [number]) for number in range(13)])
    pairs = features.images, features.texts, features.logit_scale
    assert_same_with_gradients(loss_of(features), ClipLoss()(*pairs), leaves)
    assert_same_with_gradients(loss_of(features, loss="sigmoid"), SigLipLoss()(*pairs, features.logit_bias), leaves)


@given(batches)
def test_a_pictures_other_captions_and_repeated_captions_are_not_negatives(batch):
    features, leaves = features_of(batch)
    true = {(picture, caption) for picture, captions in batch for caption in captions}
    pairs = [(row, caption) for row, (_, captions) in enumerate(batch) for caption in captions]
    negative = torch.tensor([[(picture, caption) not in true for _, caption in pairs] for picture, _ in batch])
    logits = features.logit_scale * features.images @ features.texts.T

    terms = [
        -torch.cat([logits[row, column][None], others]).log_softmax(dim=0)[0]
        for column, (row, _) in enumerate(pairs)
        for others in (logits[row][negative[row]], logits[:, column][negative[:, column]])
    ]
    assert_same_with_gradients(loss_of(features), torch.stack(terms).mean(), leaves)

    logits = features.logit_scale * features.images @ features.texts.T + features.logit_bias
    positives = torch.stack([logits[row, column] for column, (row, _) in enumerate(pairs)])
    reference = -(logsigmoid(positives).sum() + logsigmoid(-logits[negative]).sum()) / len(pairs)
    assert_same_with_gradients(loss_of(features, loss="sigmoid"), reference, leaves)


@pytest.mark.parametrize(("loss", "most"), [("infonce", 200 * 8), ("sigmoid", 200 * 8), ("triplet", 200 * 200)])
def test_what_is_kept_for_the_backward_pass_is_bounded(loss, most):
    (features, _), kept = features_of([(number, [number]) for number in range(200)]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda nothing: nothing):
        loss_of(features, loss=loss)
    assert max(kept) <= most


@given(labellings, st.sampled_from(list(DISTANCES)), st.sampled_from(["all", "semi-hard", "batch-hard"]), st.booleans())
def test_triplet_losses_and_miners_are_pytorch_metric_learnings(labels, distance, miner, soft):
    (features, leaves), measure = labelled(labels, margin=0.5), DISTANCES[distance]
    mine = {
        "all": lambda *_: None,
        "semi-hard": miners.TripletMarginMiner(0.5, "semihard", distance=measure),
        "batch-hard": miners.BatchHardMiner(distance=measure),
    }[miner]
    batch = features.images, features.groups
    reference = losses.TripletMarginLoss(0.5, smooth_loss=soft, distance=measure)(*batch, mine(*batch))
    ours = figures(features, loss="triplet", pairs="labels", distance=distance, miner=miner, soft_margin=soft)
    assert_same_with_gradients(ours["loss"], reference, leaves)
    violating, every = (len(miners.TripletMarginMiner(margin, distance=measure)(*batch)[0]) for margin in (0.5, 9))
    assert ours["active_triplets"].item() == pytest.approx(violating / max(every, 1))


def test_triplets_are_the_same_in_small_pieces(monkeypatch):
    features, leaves = labelled([0, 1, 2] * 5)
    whole = loss_of(features, loss="triplet", pairs="labels", miner="all")
    monkeypatch.setattr(comparisons, "SCORES_AT_ONCE", 40)
    assert_same_with_gradients(loss_of(features, loss="triplet", pairs="labels", miner="all"), whole, leaves)


def test_two_views_give_nt_xent_and_a_queue_adds_negatives_of_other_pictures():
    features, leaves = labelled(list(range(6)), pictures=[2] * 6)
    groups, recipe = torch.arange(12) // 2, {"pairs": "views", "flip": True, "temperature": 0.2}
    reference = losses.NTXentLoss(0.2)
    assert_same_with_gradients(loss_of(features, **recipe), reference(features.images, groups), leaves)

    keys, key_groups = normalize(torch.randn(15, 8, dtype=torch.float64)), torch.cat([groups, torch.tensor([0, 7, 8])])
    rows = torch.arange(12)
    pairs = rows, rows ^ 1, *(groups[:, None] != key_groups).nonzero().T
    expected = reference(features.images, indices_tuple=pairs, ref_emb=keys)
    assert_same_with_gradients(loss_of(features, keys=(keys, key_groups), **recipe), expected, leaves)


def mean_violation(triplets):
    terms = torch.stack([(anchor @ bad - anchor @ good + margin).relu() for anchor, good, bad, margin in triplets])
    return terms.sum() / terms.count_nonzero()


def test_caption_triplets_go_both_ways_with_each_pictures_margin():
    margins, owners = [0.1, 0.9, 0.4], [0, 0, 1, 2]
    features, leaves = features_of([(0, [0, 1]), (1, [2]), (2, [3])], margin=margins)
    images, texts, captions = features.images, features.texts, list(enumerate(owners))
    to_text = [(images[i], texts[t], texts[u], margins[i]) for t, i in captions for u, j in captions if j != i]
    to_image = [(texts[t], images[i], images[j], margins[i]) for t, i in captions for j in range(3) if j != i]
    ours = loss_of(features, loss="triplet", distance="cosine", miner="all")
    assert_same_with_gradients(ours, (mean_violation(to_text) + mean_violation(to_image)) / 2, leaves)


def test_ready_made_triplets_are_taken_as_they_are():
    features, leaves = features_of([(0, [0]), (1, [1]), (2, [2])], pictures=[2, 3, 2], margin=1.5)
    images, texts = features.images, features.texts
    rows = [(texts[0], *images[:2], 1.5), (*images[2:5], 1.5), (texts[2], *images[5:], 1.5)]
    ours = loss_of(features, loss="triplet", pairs="verdicts", distance="cosine", miner="all")
    assert_same_with_gradients(ours, mean_violation(rows), leaves)


def test_the_margin_and_the_miner_follow_their_schedules():
    (features, _), recipe = labelled([0, 1, 2] * 4, margin=0.3), {"loss": "triplet", "pairs": "labels", "steps": 7}
    margins = [figures(features, step, margin=0.3, final_margin=0.15, **recipe)["margin"].item() for step in (1, 4, 7)]
    assert margins == pytest.approx([0.3, 0.225, 0.15])
    for step, miner in ((1, "semi-hard"), (4, "all"), (7, "batch-hard")):
        assert loss_of(features, step=step, miner="curriculum", **recipe) == loss_of(features, miner=miner, **recipe)


def test_classification_comes_alone_and_then_beside_the_triplets():
    features = labelled([0, 1] * 3)[0]._replace(class_losses=torch.full((6,), 2.0))
    recipe = {"loss": "triplet", "pairs": "labels", "miner": "all", "steps": 9}
    found = [loss_of(features, step=step, class_warmup=3, class_weight=0.25, **recipe).item() for step in (3, 4)]
    assert found == pytest.approx([2, loss_of(features, **recipe).item() + 0.5])
