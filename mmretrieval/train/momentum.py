"""MoCo's source of negatives: a slowly following copy of the model, and a queue of the vectors that it has made."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from mmretrieval.train.objective import Keys
from mmretrieval.train.replicas import laid_out_like


class Momentum:
    def __init__(self, weights: Mapping[str, Tensor], momentum: float, queue_size: int) -> None:
        """`weights` are the model's own that training changes. Only these have a copy."""
        self._weights, self._momentum, self._queue_size = weights, momentum, queue_size
        self._copies = {name: weight.detach().clone() for name, weight in weights.items()}
        self._queue: Keys | None = None

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """For a while, the model is the copy."""
        with torch.no_grad():
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def before_queue(self, keys: Keys) -> Keys:
        queue = self._queue
        return (torch.cat([keys[0], queue[0]]), torch.cat([keys[1], queue[1]])) if queue else keys

    @torch.no_grad()
    def follow(self, keys: Keys) -> None:
        """After a step. `keys` are from `before_queue`."""
        self._queue = keys[0][: self._queue_size].clone(), keys[1][: self._queue_size].clone()
        for name, weight in self._weights.items():
            self._copies[name].lerp_(weight, 1 - self._momentum)

    def state(self) -> dict[str, Tensor]:
        queue = dict(zip(("queue/vectors", "queue/groups"), self._queue or (), strict=False))
        return queue | {f"{name}/momentum": copy for name, copy in self._copies.items()}

    def restore(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._copies = {name: laid_out_like(tensors[f"{name}/momentum"], copy) for name, copy in self._copies.items()}
        if "queue/vectors" in tensors:
            self._queue = tensors["queue/vectors"].to(device, copy=True), tensors["queue/groups"].to(device, copy=True)

    def _swap(self) -> None:
        for name, weight in self._weights.items():
            own = weight.clone()
            weight.copy_(self._copies[name])
            self._copies[name] = own
