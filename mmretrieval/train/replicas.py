"""One model on several ranks: copied whole (DDP), or with its weights and their optimizer state sharded (FSDP)."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from mmretrieval.train.pairs import Pairs
from mmretrieval.train.team import Team
from mmretrieval.train.tuning import towers_of


def replicate(pairs: Pairs, team: Team, *, fsdp: bool, compile: bool) -> nn.Module:
    """The module to call in place of `pairs`. Its backward pass averages the ranks' gradients."""
    blocks = [block for tower in towers_of(pairs.encoder) for block in tower.blocks]
    if compile:
        # Blocks share their code, but each tower's frozen, moving and last ones need graphs of their own.
        torch.compiler.config.recompile_limit = 64
        for block in blocks:
            # With torch's own random numbers, both passes of gradient caching drop the same units.
            block.compile(options={"fallback_random": True})
    if team.size == 1:
        return pairs
    if not fsdp:
        # Some towers carry weights that they never use, such as BERT's pooler.
        return DistributedDataParallel(pairs, broadcast_buffers=False, find_unused_parameters=True)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(team.device.type, (team.size,))
    for module in (*blocks, pairs):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return pairs


def averaging(replica: nn.Module, wanted: bool) -> AbstractContextManager:
    """Around a forward pass: whether its backward pass should average the gradients so far. FSDP always does."""
    return replica.no_sync() if isinstance(replica, DistributedDataParallel) and not wanted else nullcontext()


def whole(tensor: Tensor) -> Tensor:
    """A sharded tensor put together. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def collect(tensors: Mapping[str, Tensor], team: Team) -> dict[str, Tensor]:
    """The tensors, whole and on the CPU, for the leader. Every rank must call it, and the others get nothing."""
    gathered = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in gathered if team.is_leader}


def laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """This rank's part of a whole tensor that every rank has."""
    if isinstance(model, DTensor):
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor.to(model.device, copy=True)
