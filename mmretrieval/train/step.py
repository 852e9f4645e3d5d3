"""One optimizer step, on a contrastive batch of any size."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmretrieval.models.devices import half_precision
from mmretrieval.train import replicas
from mmretrieval.train.attention import quickest_attention
from mmretrieval.train.memory import choose_micro_batch
from mmretrieval.train.momentum import Momentum
from mmretrieval.train.objective import Keys, grouped, objective
from mmretrieval.train.pairs import Batch, Features, Pairs
from mmretrieval.train.recipe import Recipe
from mmretrieval.train.team import Team
from mmretrieval.train.tuning import tuned_weights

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

    def __init__(self, pairs: Pairs, recipe: Recipe, team: Team, steps: int, probe: Batch) -> None:
        """`probe` is a few typical examples, the same on every rank."""
        self.pairs, self.recipe, self.team, self.steps = pairs, recipe, team, steps
        self.half = _PRECISIONS.get(recipe.precision, half_precision(team.device))
        if pairs.spare_bias.requires_grad:
            pairs.fit_spare_bias(probe)
        with self._autocast():
            micro_batch = recipe.micro_batch or choose_micro_batch(pairs, probe, recipe.batch_size)
        self.micro_batch = min(team.share(micro_batch))
        self.replica = replicas.replicate(pairs, team, fsdp=recipe.fsdp, compile=bool(recipe.compile))
        self.weights = [weight for weight in pairs.parameters() if weight.requires_grad]
        self.optimizer = _adamw(self.weights, recipe.wd)
        self.scaler = torch.GradScaler(team.device.type, init_scale=1024, enabled=self.half == torch.float16)
        self.momentum = self._momentum()

    def step(self, chunks: Sequence[Batch], number: int, lr: float) -> dict[str, Any]:
        """Takes the run's step `number` and returns its figures. A step that is not finite changes no weight."""
        keys = self._keys(chunks, number)
        figures = self.backward(chunks, number, keys)
        self.scaler.unscale_(self.optimizer)
        figures["grad_norm"] = replicas.whole(torch.nn.utils.clip_grad_norm_(self.weights, self.recipe.grad_clip_norm))
        numbers = {name: figure.item() for name, figure in figures.items()}
        # All are those of the whole batch, so all ranks decide alike.
        finite = math.isfinite(sum(numbers.values()))
        if finite:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            self.pairs.limit_temperature()
            if self.momentum and keys:
                self.momentum.follow(keys)
        self.scaler.update()
        self.optimizer.zero_grad()
        return numbers if finite else {"loss": None, "skipped": True}

    def backward(self, chunks: Sequence[Batch], number: int, keys: Keys | None = None) -> dict[str, Tensor]:
        """Leaves the gradients of the whole batch's loss, with one micro-batch's activations in memory at a time.

        This is gradient caching (Gao et al., 2021). All but the last micro-batch first run without a graph, to give
        the loss its features, and then again, with the same dropout, to carry the features' gradients to the weights.
        """
        *early, last = range(len(chunks))
        with torch.no_grad():
            cached = [Features(*map(_as_leaf, self._encode(chunks, chunk, number))) for chunk in early]
        features = self._joined([*cached, self._encode(chunks, last, number, final=not early)])
        figures = objective(features, self.recipe, number, self.steps, keys)
        self.scaler.scale(figures["loss"]).backward()
        for chunk, leaves in enumerate(cached):
            again = self._encode(chunks, chunk, number, final=chunk == early[-1])
            pairs = zip(again, leaves, strict=True)
            live = {field: leaf.grad for field, leaf in pairs if field.requires_grad and leaf.grad is not None}
            torch.autograd.backward(list(live), list(live.values()))
        return figures

    def tuned(self) -> dict[str, Tensor]:
        """For the leader: the encoder's tensors that training changes, by name."""
        return replicas.collect(tuned_weights(self.pairs.encoder), self.team)

    def head(self) -> np.ndarray | None:
        """For the leader: the projection head, if there is one, as `Additions` holds it."""
        parts = replicas.collect(dict(self.pairs.head.named_parameters()) if self.pairs.head else {}, self.team)
        return torch.column_stack([parts["weight"], parts["bias"]]).numpy() if parts else None

    @torch.no_grad()
    def start_with(self, tensors: Mapping[str, Tensor]) -> None:
        """Sets some weights before the first step."""
        for name, tensor in tensors.items():
            weight = self.pairs.get_parameter(name)
            weight.copy_(replicas.laid_out_like(tensor, weight))
        self.momentum = self._momentum()

    def state(self) -> dict[str, Tensor]:
        """For the leader: all that `restore` needs."""
        tensors = {
            "loss_scale": torch.tensor([self.scaler.get_scale(), self.scaler.state_dict().get("_growth_tracker", 0)])
        }
        for name, weight in tuned_weights(self.pairs).items():
            tensors[name] = weight
            tensors |= {f"{name}/{key}": value for key, value in self.optimizer.state.get(weight, {}).items()}
        return replicas.collect(tensors | (self.momentum.state() if self.momentum else {}), self.team)

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        scale, steady_steps = tensors["loss_scale"].tolist()
        self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale, "_growth_tracker": int(steady_steps)})
        for name, weight in tuned_weights(self.pairs).items():
            weight.copy_(replicas.laid_out_like(tensors[name], weight))
            if f"{name}/step" in tensors:
                moments = {key: replicas.laid_out_like(tensors[f"{name}/{key}"], weight) for key in _MOMENTS}
                self.optimizer.state[weight] = {"step": tensors[f"{name}/step"].to(weight.device, copy=True), **moments}
        if self.momentum:
            self.momentum.restore(tensors, self.team.device)

    def _encode(self, chunks: Sequence[Batch], chunk: int, number: int, *, final: bool = False) -> Features:
        """`final` marks the pass whose gradients are the step's last."""
        seed_torch(self.recipe.seed, number, self.team.rank, chunk)
        with replicas.averaging(self.replica, final), self._autocast():
            return self.replica(chunks[chunk])

    def _joined(self, parts: Sequence[Features]) -> Features:
        """The features of all ranks' micro-batches."""
        return Features(*(self.team.gather(torch.cat(field)) for field in zip(*parts, strict=True)))

    def _keys(self, chunks: Sequence[Batch], number: int) -> Keys | None:
        if not self.momentum:
            return None
        with self.momentum.standing_in():
            parts = [self._encode(chunks, chunk, -number) for chunk in range(len(chunks))]
            side, groups = grouped(self._joined(parts), self.recipe)
        return self.momentum.before_queue((side.vectors, groups))

    def _momentum(self) -> Momentum | None:
        recipe = self.recipe
        return Momentum(tuned_weights(self.pairs), recipe.momentum, recipe.queue_size) if recipe.queue_size else None

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        device, half = self.team.device.type, self.half is not None
        with torch.autocast(device, self.half, enabled=half), quickest_attention(device, half=half):
            yield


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
