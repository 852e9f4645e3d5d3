"""One optimizer step, on a contrastive batch of any size."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmretrieval.data.parallel import batched
from mmretrieval.models.devices import half_precision
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.train import replicas
from mmretrieval.train.examples import Example
from mmretrieval.train.losses import LOSSES, Features
from mmretrieval.train.memory import choose_micro_batch
from mmretrieval.train.pairs import PictureCaptionPairs, collate
from mmretrieval.train.recipe import Recipe
from mmretrieval.train.team import Team
from mmretrieval.train.tuning import prepare, tuned_weights

_PRECISIONS = {
    "fp32": None,
    "amp_bf16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "amp": torch.float16,
    "fp16": torch.float16,
}
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Learner:
    """A model with its loss and its optimizer. Under `torchrun`, every rank calls each method at the same time."""

    def __init__(self, encoder: DualEncoder, recipe: Recipe, team: Team, probe: Sequence[Example]) -> None:
        """`probe` is a few typical examples, the same on every rank."""
        self.recipe, self.team = recipe, team
        self.half = _PRECISIONS.get(recipe.precision, half_precision(team.device))
        seed_torch(recipe.seed)
        prepare(encoder, recipe)
        self.pairs = PictureCaptionPairs(encoder.to(team.device))
        if recipe.loss == "sigmoid":
            self.pairs.learn_bias(collate(probe, team.device))
        with self._autocast():
            micro_batch = recipe.micro_batch or choose_micro_batch(self.pairs, probe[:2], recipe.batch_size)
        self.micro_batch = min(team.share(micro_batch))
        self.replica = replicas.replicate(self.pairs, team, fsdp=recipe.fsdp, compile=recipe.compile)
        self.weights = [weight for weight in self.pairs.parameters() if weight.requires_grad]
        self.optimizer = _adamw(self.weights, recipe.wd)
        self.scaler = torch.GradScaler(team.device.type, init_scale=1024, enabled=self.half == torch.float16)

    def step(self, examples: Sequence[Example], number: int, lr: float) -> dict[str, Any]:
        """Takes the run's step `number` and returns its figures. A step that is not finite changes no weight."""
        loss = self.backward(examples, number)
        self.scaler.unscale_(self.optimizer)
        norm = replicas.whole(torch.nn.utils.clip_grad_norm_(self.weights, self.recipe.grad_clip_norm)).item()
        # Both numbers are those of the whole batch, so all ranks decide alike.
        finite = math.isfinite(loss + norm)
        if finite:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            self.pairs.limit_temperature()
        self.scaler.update()
        self.optimizer.zero_grad()
        return {"loss": loss, "grad_norm": norm} if finite else {"loss": None, "skipped": True}

    def backward(self, examples: Sequence[Example], number: int) -> float:
        """Leaves the gradients of the whole batch's loss, with one micro-batch's activations in memory at a time.

        This is gradient caching (Gao et al., 2021). All but the last micro-batch first run without a graph, to give
        the loss its features, and then again, with the same dropout, to carry the features' gradients to the weights.
        """
        chunks = list(batched(examples, self.micro_batch))

        def encode(chunk: int, *, final: bool = False) -> Features:
            seed_torch(self.recipe.seed, number, self.team.rank, chunk)
            with replicas.averaging(self.replica, final), self._autocast():
                return self.replica(collate(chunks[chunk], self.team.device))

        with torch.no_grad():
            cached = [Features(*map(_as_leaf, encode(chunk))) for chunk in range(len(chunks) - 1)]
        fields = zip(*cached, encode(len(cached), final=not cached), strict=True)
        loss = LOSSES[self.recipe.loss](Features(*(self.team.gather(torch.cat(field)) for field in fields)))
        self.scaler.scale(loss).backward()
        for chunk, leaves in enumerate(cached):
            again = encode(chunk, final=chunk == len(cached) - 1)
            live = {field: leaf.grad for field, leaf in zip(again, leaves, strict=True) if field.requires_grad}
            torch.autograd.backward(list(live), list(live.values()))
        return loss.item()

    def tuned_encoder(self) -> dict[str, Tensor]:
        """For the leader: the encoder's tensors that training changes, by name."""
        return replicas.collect(tuned_weights(self.pairs.encoder), self.team)

    def state(self) -> dict[str, Tensor]:
        """For the leader: all that `restore` needs."""
        tensors = {
            "loss_scale": torch.tensor([self.scaler.get_scale(), self.scaler.state_dict().get("_growth_tracker", 0)])
        }
        for name, weight in tuned_weights(self.pairs).items():
            tensors[name] = weight
            tensors |= {f"{name}/{key}": value for key, value in self.optimizer.state.get(weight, {}).items()}
        return replicas.collect(tensors, self.team)

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        scale, steady_steps = tensors["loss_scale"].tolist()
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": int(steady_steps)})
        for name, weight in tuned_weights(self.pairs).items():
            weight.copy_(replicas.laid_out_like(tensors[name], weight))
            if f"{name}/step" in tensors:
                moments = {key: replicas.laid_out_like(tensors[f"{name}/{key}"], weight) for key in _MOMENTS}
                self.optimizer.state[weight] = {"step": tensors[f"{name}/step"].to(weight.device, copy=True), **moments}

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.team.device.type, self.half, enabled=self.half is not None)


def learning_rate(step: int, steps: int, recipe: Recipe) -> float:
    """For `step` from 1 to `steps`: a linear warm-up, a tenth of the run unless the recipe says, then a cosine."""
    warmup = min(math.ceil(steps / 10), 2000) if recipe.warmup is None else recipe.warmup
    if step <= warmup:
        return recipe.lr * step / warmup
    return recipe.lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2


def seed_torch(*place: int) -> None:
    """Randomness depends on the place in the run alone, so no generator's state has to be saved or replayed."""
    torch.manual_seed(random.Random(str(place)).getrandbits(63))


def _adamw(weights: Sequence[Tensor], decay: float) -> torch.optim.AdamW:
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6, fused=True)


def _as_leaf(field: Tensor) -> Tensor:
    return field.detach().requires_grad_(field.is_floating_point())
