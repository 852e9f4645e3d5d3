"""The processes that train together under `torchrun`. One process alone is a team of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
from torch import Tensor, distributed

from mmretrieval.data.parallel import CORES_VARIABLE, core_count, limit_cores
from mmretrieval.models.devices import choose_device

T = TypeVar("T")

_PATIENCE = timedelta(hours=2)
"""The others wait this long while the leader validates. A process that dies is noticed at once, by `torchrun`."""


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """The leader alone validates and writes files."""
        return self.rank == 0

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's [n, ...], where n may differ, joined in order of rank. Gradients flow back into `rows`.

        Each rank goes on to compute the same loss of the whole batch, so the gradient of its own rows is complete
        without any exchange. It is multiplied by the team's size, because the ranks' gradients are later averaged.
        """
        if self.size == 1:
            return rows
        lengths = [int(length) for length in self._exchange(torch.tensor([len(rows)], device=rows.device))]
        if not any(lengths):
            return rows
        padded = rows.new_zeros((max(lengths), *rows.shape[1:]))
        padded[: len(rows)] = rows.detach()
        parts = [part[:length] for part, length in zip(self._exchange(padded), lengths, strict=True)]
        if rows.requires_grad:
            parts[self.rank] = rows.clone()
            parts[self.rank].register_hook(lambda gradient: gradient * self.size)
        return torch.cat(parts)

    def share(self, value: object) -> list:
        """Every rank's number, or nested list of numbers. It returns once all ranks have come this far."""
        return [value] if self.size == 1 else self.gather(torch.tensor([value], device=self.device)).tolist()

    def from_leader(self, value: T | None) -> T:
        """The leader's value, on every rank. Tensors in it must be on the CPU."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return cast(T, box[0])

    def wait(self) -> None:
        self.share(0)

    def _exchange(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        distributed.all_gather(parts, tensor)
        return parts


@contextmanager
def join_team(requested_device: str | None) -> Iterator[Team]:
    device = torch.device(choose_device(requested_device))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team(device)
        return
    if CORES_VARIABLE not in os.environ:  # The processes of a machine share its cores for decoding.
        limit_cores(max(1, core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    ours = not distributed.is_initialized()
    if ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield Team(device, distributed.get_rank(), distributed.get_world_size())
    if ours:  # Not after an error, when it could wait for ranks that never come.
        distributed.destroy_process_group()
