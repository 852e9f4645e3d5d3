"""Whole runs on tiny models: what they save, what they refuse, and how they survive being stopped."""

import json
import pickle
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import open_clip
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from click.testing import CliRunner
from filelock import FileLock

import mmretrieval
from mmretrieval import UserError, train_model
from mmretrieval.cli.main import app
from mmretrieval.train.folder import RunFolder
from mmretrieval.train.interrupts import deferred_signals
from mmretrieval.train.step import Learner
from mmretrieval.train.validation import Validation

QUICK = {"batch_size": 8, "max_steps": 12, "val_every": 12, "lr": 1e-3, "precision": "fp32", "device": "cpu"}


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return tiny.write_colour_shard(tmp_path_factory.mktemp("data") / "train.tar", 44)


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    return tiny.write_colour_shard(tmp_path_factory.mktemp("data") / "val.tar", 8, first_seed=800)


@pytest.fixture
def train(shard, val, open_clip_folder, tmp_path):
    def train(out="run", data=shard, **settings):
        return train_model(
            data, tmp_path / out, **{"val_data": val, "model": str(open_clip_folder), **QUICK, **settings}
        )

    return train


def weights_of(model):
    return safetensors.torch.load_file(next(model.glob("*.safetensors")))


def assert_same_weights(model, other):
    torch.testing.assert_close(weights_of(model), weights_of(other), rtol=0, atol=0)


def losses_of(run):
    return [(line["step"], line["loss"]) for line in RunFolder(run).metrics()]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize(
    ("settings", "message"), [({"batch_size": 1}, "nothing to contrast"), ({"margin": 0.5}, "add --loss triplet")]
)
def test_settings_that_would_do_nothing_are_refused(train, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(**settings)
    assert not (tmp_path / "run").exists()


def test_one_validation_picture_is_refused(train, tmp_path):
    with pytest.raises(UserError, match="none can be judged"):
        train(val_data=tiny.write_colour_shard(tmp_path / "one.tar", 1, first_seed=900))


def test_a_further_ctrl_c_does_not_wait_for_the_save():
    heard = []
    with mock.patch("time.monotonic", side_effect=[0, 0.1, 5]), pytest.raises(KeyboardInterrupt), deferred_signals():
        for press in range(4):
            signal.raise_signal(signal.SIGINT)
            heard.append(press)
    assert heard == [0, 1]


def test_a_run_learns_and_saves_a_model_that_its_own_library_loads(train, model_folder, val, tmp_path):
    report = train(model=str(model_folder), max_steps=24, val_every=24, blend=1.0, warmup=8)
    assert report.after["image_retrieval_recall@1"] >= report.before["image_retrieval_recall@1"] + 0.25
    tuned = mmretrieval.load_model(report.model, exact=True)
    assert mmretrieval.evaluate_retrieval(val, model=tuned) == pytest.approx(report.after, abs=0.13)
    lines = RunFolder(tmp_path / "run").metrics()
    assert [line["step"] for line in lines] == list(range(1, 25))
    assert all(line["samples_per_s"] > 0 for line in lines)
    assert {file.name for file in (tmp_path / "run").glob("[!.]*")} == {
        "model",
        "metrics.jsonl",
        "report.html",
        "run.json",
        "validations.json",
    }
    if (report.model / "open_clip_config.json").exists():
        network = open_clip.create_model(f"local-dir:{report.model}", require_pretrained=True)
    else:
        network = transformers.AutoModel.from_pretrained(report.model)
    assert network.logit_scale.exp().item() == pytest.approx(tuned.spec.logit_scale)


def test_the_saved_model_is_never_worse_than_the_start(train):
    good = train("good", max_steps=30, val_every=30, blend=1.0)
    wrecked = train("wrecked", model=str(good.model), lr=1.0, max_steps=3, blend=1.0, top_blocks="all")
    assert (wrecked.best_step, wrecked.after) == (0, wrecked.before)
    assert_same_weights(wrecked.model, good.model)
    assert "No step beat the starting model" in wrecked.report.read_text()


def test_bad_samples_and_validation_pictures_are_named_and_never_trained_on(train, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    pictures = {name: tiny.encoded(tiny.picture(seed)) for seed, name in enumerate(("a", "b", "held", "bare"))}
    members = {f"{name}.jpg": data for name, data in pictures.items()} | {
        "<b>.jpg": b"junk",
        "a.pyd": pickle.dumps(Trap()),
    }
    members |= {f"{name}.txt": f"a photo of {name}" for name in ("a", "b", "held", "<b>")}
    data = tiny.write_tar(tmp_path / "mixed.tar", members)
    held = {"copy.jpg": pictures["held"], "copy.txt": "<script>alert(1)</script>"}
    val = tiny.write_tar(tmp_path / "val.tar", held | {"more.jpg": tiny.encoded(tiny.picture(9)), "more.txt": "more"})
    with mock.patch.object(Learner, "step", autospec=True, side_effect=Learner.step) as step:
        report = train(data=data, val_data=val, max_steps=2)
    assert len({one for call in step.call_args_list for chunk in call.args[1] for one in chunk.image_ids.tolist()}) == 2
    assert report.skipped == {
        f"{data}/bare.jpg": "it has no caption",
        f"{data}/held.jpg": "it is a copy of a validation picture",
        f"{data}/<b>.jpg": "it is not a picture in a known format",
    }
    page = report.report.read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
    assert "<b>.jpg" not in page
    assert not (tmp_path / "unpickled").exists()

    with pytest.raises(UserError, match="No training picture can be used"):
        train("other", data=shutil.copy(val, tmp_path / "copy.tar"), val_data=val)


def test_a_used_folder_is_refused_to_any_other_run_and_left_as_it_is(train, val, tmp_path, clip_folder, photos):
    first, before = train(max_steps=1), contents(tmp_path / "run")
    more = tiny.write_colour_shard(tmp_path / "more.tar", 9)
    for change, key in (
        ({"lr": 0.5}, "lr is 0.001 and not 0.5"),
        ({"model": str(clip_folder)}, "model"),
        ({"data": more}, "training_data"),
    ):
        with pytest.raises(UserError, match=f"holds a different run, whose {key}"):
            train(max_steps=1, **change)
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(UserError, match="Another process"):
        train(max_steps=1)
    assert contents(tmp_path / "run") == before
    with mock.patch.object(Learner, "step", side_effect=AssertionError):
        assert train(max_steps=1, workers=1) == first
    with pytest.raises(UserError, match="is not empty"):
        train(photos)


def test_a_run_that_failed_to_start_does_not_hold_its_folder(train, open_clip_folder, tmp_path):
    broken = shutil.copytree(open_clip_folder, tmp_path / "broken")
    (broken / "open_clip_model.safetensors").write_bytes(b"junk")
    with pytest.raises(UserError, match="Cannot load the model"):
        train(model=str(broken))
    assert train(max_steps=1).steps == 1


def test_steps_that_are_not_finite_stop_the_run_and_are_not_saved(train, tmp_path, open_clip_folder):
    with pytest.raises(UserError, match=r"not finite in 5 steps in a row.*lower --lr"):
        train(lr=1e30, val_every=3)
    assert [loss for _, loss in losses_of(tmp_path / "run")][-5:] == [None] * 5
    assert_same_weights(tmp_path / "run" / "model", open_clip_folder)
    assert all(tensor.isfinite().all() for tensor in RunFolder(tmp_path / "run").load_checkpoint()[1].values())


def failing(owner, name, at_call):
    """Crashes just after that call has done its work."""
    real, calls = getattr(owner, name), iter(range(1, 1000))

    def crash(*arguments, **options):
        result = real(*arguments, **options)
        if next(calls) == at_call:
            raise MemoryError
        return result

    return mock.patch.object(owner, name, crash)


def test_a_crash_at_each_stage_still_ends_with_the_weights_of_an_unbroken_run(train, tmp_path):
    settings = {"val_every": 4, "save_minutes": 0, "micro_batch": 5, "patch_dropout": 0.25, "crop_scale": 0.5}
    settings |= {"captions": 1, "lora_rank": 2, "loss": "sigmoid", "lr": 1e-2}
    unbroken = train("unbroken", **settings)
    for stage in (
        failing(RunFolder, "save_model", 1),
        failing(RunFolder, "append_metrics", 3),
        failing(safetensors.torch, "save_file", 1),
        failing(Validation, "judge", 1),
        failing(RunFolder, "add_verdict", 2),
        failing(RunFolder, "add_verdict", 1),
    ):
        with stage, pytest.raises(MemoryError):
            train(**settings)
    resumed = train(**settings)
    assert resumed.best_step == unbroken.best_step > 0
    assert losses_of(tmp_path / "run") == losses_of(tmp_path / "unbroken")
    assert_same_weights(resumed.model, unbroken.model)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_command_saves_on_sigterm_and_resumes_after_sigkill(shard, val, open_clip_folder, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(tiny.COLOURS))
    (tmp_path / "recipe.toml").write_text("val_every = 60\nlr = 0.5")
    command = ["train", "--train-data", shard, "--model", open_clip_folder, "--config", tmp_path / "recipe.toml"]
    command += ["--zeroshot-data", val, "--zeroshot-labels-file", tmp_path / "labels.txt", "--device", "cpu"]
    command = [*map(str, command), "--lr", "1e-3", "--batch-size", "6", "--max-steps", "60", "--out"]
    run = RunFolder(tmp_path / "run")

    def stop_after(step, how):
        with subprocess.Popen(
            [sys.executable, "-m", "mmretrieval", *command, run.path], stderr=subprocess.PIPE, text=True
        ) as process:
            while len(run.metrics()) < step and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(how)
            said = process.stderr.read()
        assert process.returncode == -how, said
        return said

    assert "The same command resumes" in stop_after(3, signal.SIGTERM)
    saved = run.load_checkpoint()[0].step
    assert saved == len(run.metrics())
    assert f"Resuming after step {saved} of 60" in stop_after(saved + 3, signal.SIGKILL)

    resumed = CliRunner().invoke(app, [*command, str(run.path)], catch_exceptions=False)
    unbroken = json.loads(CliRunner().invoke(app, [*command, str(tmp_path / "unbroken"), "--json"]).stdout)
    assert "Saved the model of step 60 of 60" in resumed.stdout
    assert unbroken["after"]["acc1"] > unbroken["before"]["acc1"]
    assert losses_of(run.path) == losses_of(tmp_path / "unbroken")
    assert_same_weights(run.model, tmp_path / "unbroken" / "model")


def test_from_scratch_keeps_a_models_architecture_and_none_of_its_weights(train, model_folder):
    report = train(model=str(model_folder), from_scratch=True, max_steps=1, lr=0.0, seed=1)
    new, old = weights_of(report.model), weights_of(model_folder)
    assert {name: weight.shape for name, weight in new.items()} == {name: weight.shape for name, weight in old.items()}
    assert not any(new[name].equal(old[name]) for name in new if new[name].ndim)


def test_a_new_model_needs_a_sound_architecture_and_then_resumes(train):
    with pytest.raises(UserError, match="needs an architecture"):
        train(model=None, from_scratch=True)
    with pytest.raises(UserError, match="Cannot build the model"):
        train(model=None, from_scratch=True, architecture={"embed_dim": 8})
    settings = {"model": None, "recipe": "scratch-small", "architecture": tiny.OPEN_CLIP_CONFIG, "save_minutes": 0}
    with failing(RunFolder, "save_checkpoint", 2), pytest.raises(MemoryError):
        train(**settings)
    resumed = train(**settings)
    assert resumed.best_step == 12
    assert_same_weights(resumed.model, train("unbroken", **settings).model)


@pytest.mark.parametrize("picture_model", ["test_vit", "test_resnet"])
def test_a_timm_model_and_a_transformers_encoder_make_a_pair(train, tmp_path, picture_model):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "picture", "something", *tiny.COLOURS]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertConfig(vocab_size=len(words), **sizes).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(
        tmp_path / "bert"
    )
    vision = {"timm_model_name": picture_model, "image_size": 32, "timm_pool": "avg"}
    vision |= {"timm_model_kwargs": {"img_size": 32, "patch_size": 8}} if "vit" in picture_model else {}
    text = {"hf_model_name": str(tmp_path / "bert"), "hf_pooler_type": "mean_pooler", "context_length": 8}
    architecture = {"embed_dim": 32, "vision_cfg": vision, "text_cfg": text}
    report = train(model=None, recipe="scratch-pair", architecture=architecture, max_steps=40, val_every=40, lr=3e-3)
    assert report.after["image_retrieval_recall@1"] >= 0.5
    assert open_clip.create_model(f"local-dir:{report.model}", require_pretrained=True).text.config.model_type == "bert"
    shutil.rmtree(tmp_path / "bert")
    assert train("tuned", model=str(report.model), max_steps=1, top_blocks=1).before == report.after


def test_tensorboard_gets_the_curves(train, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(max_steps=2, tensorboard=True)
    logged = events.EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, pytest.approx(event.value)) for event in logged] == losses_of(tmp_path / "run")
