"""The losses against open_clip's, and against their definitions written out pair by pair."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip.loss import ClipLoss, SigLipLoss
from torch.nn.functional import logsigmoid, normalize

from mmretrieval.train import losses
from mmretrieval.train.losses import Features, infonce_loss, sigmoid_loss

# Each picture is its id and its captions' ids, drawn from so few that copies are common.
batches = st.lists(
    st.tuples(st.integers(0, 5), st.lists(st.integers(0, 9), min_size=1, max_size=3)), min_size=1, max_size=6
)


def features_of(batch):
    torch.manual_seed(len(batch))
    text_ids = [caption for _, captions in batch for caption in captions]
    images, texts = (normalize(torch.randn(count, 8, dtype=torch.float64)) for count in (len(batch), len(text_ids)))
    scale, bias = torch.tensor([[30.0], [-4.0]], dtype=torch.float64)
    counts, image_ids = torch.tensor([(len(captions), picture) for picture, captions in batch]).T
    features = Features(images, texts, counts, image_ids, torch.tensor(text_ids), scale.clone(), bias.clone())
    return Features(*(field.requires_grad_(field.is_floating_point()) for field in features))


def assert_same_with_gradients(ours, reference, features):
    leaves = [field for field in features if field.requires_grad]
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(loss, leaves, materialize_grads=True)) for loss in (ours, reference)),
        check_dtype=False,
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize("scores_at_once", [1, 40, 1 << 22])
def test_distinct_pairs_give_open_clips_losses_in_chunks_of_any_size(monkeypatch, scores_at_once):
    monkeypatch.setattr(losses, "SCORES_AT_ONCE", scores_at_once)
    features = features_of([(number, [number]) for number in range(13)])
    pairs = features.images, features.texts, features.logit_scale
    assert_same_with_gradients(infonce_loss(features), ClipLoss()(*pairs), features)
    assert_same_with_gradients(sigmoid_loss(features), SigLipLoss()(*pairs, features.logit_bias), features)


@given(batches)
def test_a_pictures_other_captions_and_repeated_captions_are_not_negatives(batch):
    features = features_of(batch)
    true = {(picture, caption) for picture, captions in batch for caption in captions}
    pairs = [(row, caption) for row, (_, captions) in enumerate(batch) for caption in captions]
    negative = torch.tensor([[(picture, caption) not in true for _, caption in pairs] for picture, _ in batch])
    logits = features.logit_scale * features.images @ features.texts.T

    terms = [
        -torch.cat([logits[row, column][None], others]).log_softmax(dim=0)[0]
        for column, (row, _) in enumerate(pairs)
        for others in (logits[row][negative[row]], logits[:, column][negative[:, column]])
    ]
    assert_same_with_gradients(infonce_loss(features), torch.stack(terms).mean(), features)

    logits = features.logit_scale * features.images @ features.texts.T + features.logit_bias
    positives = torch.stack([logits[row, column] for column, (row, _) in enumerate(pairs)])
    reference = -(logsigmoid(positives).sum() + logsigmoid(-logits[negative]).sum()) / len(pairs)
    assert_same_with_gradients(sigmoid_loss(features), reference, features)


@pytest.mark.parametrize("loss", [infonce_loss, sigmoid_loss])
def test_no_square_of_the_batch_is_kept_for_the_backward_pass(loss):
    features, kept = features_of([(number, [number]) for number in range(200)]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda nothing: nothing):
        loss(features)
    assert max(kept) <= features.images.numel()
