"""Two ranks on the CPU, with gloo. Starting them is slow, so one `torchrun` of this file makes every check."""

import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
from bench import Bench
from safetensors.torch import load_file

from mmretrieval import train_model
from mmretrieval.data.sample import Skips
from mmretrieval.data.sources import read_samples
from mmretrieval.train.replicas import whole
from mmretrieval.train.step import Learner
from mmretrieval.train.team import join_team


def test_two_ranks(tmp_path, open_clip_folder, siglip_folder):
    tiny.write_colour_shard(tmp_path / "one.tar", 32)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *torchrun, __file__, tmp_path, open_clip_folder, siglip_folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("every check passed") == 2


def check_gradients(team, shard, model, **settings):
    """The ranks' halves of a batch give the gradients of the whole, and one rank's infinity stops the step on both."""
    samples = read_samples(shard, Skips())[:10]
    samples[1] = replace(samples[1], captions=samples[1].captions[:1])  # So the ranks hold unequal numbers of captions.
    alone = Bench(model, samples, **settings | {"micro_batch": 10})
    together = Bench(model, samples, team, **settings)
    together.examples = together.examples[5 * team.rank :][:5]

    assert together.backward() == pytest.approx(alone.backward(), rel=1e-4)
    ours, reference = ([whole(weight.grad) for weight in bench.learner.weights] for bench in (together, alone))
    torch.testing.assert_close(ours, reference, rtol=1e-3, atol=1e-4)

    if team.rank == 1:
        together.pairs.encoder.std.zero_()
    assert together.step(2)["skipped"]


def check_resuming(team, folder, model, name, **settings):
    """Ctrl-C on one rank saves on both, and the run then ends with the weights of an unbroken one."""
    step = Learner.step

    def interrupted(learner, examples, number, lr):
        if (number, team.rank) == (3, 1):
            signal.raise_signal(signal.SIGINT)
        return step(learner, examples, number, lr)

    def train(kind):
        usual = {"batch_size": 4, "max_steps": 8, "val_every": 8, "lr": 1e-3, "workers": 2, "device": "cpu"}
        report = train_model(folder / "one.tar", folder / f"{kind}-{name}", model=str(model), **usual, **settings)
        assert report.best_step == 8
        return load_file(report.model / "open_clip_model.safetensors")

    with mock.patch.object(Learner, "step", interrupted), pytest.raises(KeyboardInterrupt):
        train("broken")
    assert (folder / f"broken-{name}" / "checkpoint.safetensors").exists()
    torch.testing.assert_close(train("broken"), train("unbroken"), rtol=0, atol=0)


def main(folder, open_clip_model, siglip_model):
    with join_team("cpu") as team:
        for fsdp in (False, True):
            check_gradients(team, folder / "one.tar", open_clip_model, fsdp=fsdp, micro_batch=5, top_blocks="all")
            check_gradients(
                team, folder / "one.tar", open_clip_model, fsdp=fsdp, micro_batch=2, loss="sigmoid", lora_rank=2
            )
            check_gradients(team, folder / "one.tar", siglip_model, fsdp=fsdp, micro_batch=2, top_blocks=1)
            identities = {"fsdp": fsdp, "pairs": "labels", "miner": "all", "class_weight": 0.5}
            check_gradients(team, folder / "one.tar", open_clip_model, micro_batch=2, **identities)
            identities |= {"mine_epochs": 0.5, "queue_size": 12, "top_blocks": 1, "keep_text": False}
            check_resuming(team, folder, open_clip_model, f"labels-{fsdp}", **identities)
        check_resuming(team, folder, open_clip_model, "captions", patch_dropout=0.25)
    print("every check passed")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
