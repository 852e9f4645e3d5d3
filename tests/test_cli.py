import csv
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny

import mmretrieval

ROOT = Path(__file__).parent.parent


def test_the_whole_chain(run, open_clip_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_colour_shard(tmp_path / "in.tar", 16)
    Path("labels.txt").write_text("\n".join(tiny.COLOURS), encoding="utf-16")
    Path("templates.txt").write_text("a {c} picture\n\nsomething {}\n")
    prompts = "--labels-file labels.txt --templates-file templates.txt"

    def result(command):
        outcome = run(*shlex.split(command.replace("MODEL", shlex.quote(str(open_clip_folder)))), "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    assert result("pack in.tar --out shards --val-fraction 0.25") == {"train": 12, "val": 4, "skipped": {}}
    assert result("eval retrieval shards/val --model MODEL")["image_retrieval_recall@5"] == 1
    assert set(result(f"eval zeroshot shards {prompts} --model MODEL")) == {"acc1", "acc5", "mean_per_class_recall"}
    assert result("embed shards --out vectors --model MODEL --exact")["count"] == 12
    assert result("index vectors shards/val --index index")["count"] == result("info --index index")["count"] == 16
    hits = result("search a red picture --index index --top 3")
    assert result(f"search --image {hits[2]['path']} --index index")[0]["path"] != hits[2]["path"]
    assert run("search", "a red picture", "--index", "index").out.splitlines()[1].split() == [
        f"{hits[0]['score']:.3f}",
        hits[0]["path"],
    ]
    assert re.search(r"pictures +16\n", run("info", "--index", "index").out)
    [row, *_] = result(f"classify shards {prompts} --model MODEL --top 8")
    assert {row["label"], *(guess["label"] for guess in row["runners_up"])} == set(tiny.COLOURS)


def test_names_and_labels_stay_text(run, open_clip_folder, photos):
    file = (photos / "00.jpg").rename(photos / "\x1b[2J\n.jpg")
    command = ("classify", file, "--labels", '=1+1, "dog, wet"', "--model", open_clip_folder)
    assert "\\x1b[2J\\n.jpg" in run(*command).out
    [row] = csv.DictReader(run(*command, "--csv").out.splitlines(keepends=True))
    assert (row["path"], {row["label"], row["label_2"]}) == (str(file), {"'=1+1", "dog, wet"})
    assert float(row["score"]) + float(row["score_2"]) == pytest.approx(1, abs=1e-5)


def test_a_bad_picture_is_named_and_counted_and_the_job_goes_on(run, open_clip_folder, photos):
    (photos / "03.jpg").write_bytes(b"")
    outcome = run("classify", photos, "--labels", "a,b", "--model", open_clip_folder, "--json")
    assert (outcome.code, len(json.loads(outcome.out))) == (0, 11)
    assert outcome.err.endswith(f"Skipped {photos / '03.jpg'}: the file is empty\nSkipped 1 in all.\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("index nowhere --index index", "nowhere does not exist"),
        ("index photos --index index --model fastest", "no model or folder called 'fastest'"),
        ("search cat --index photos", "no index in"),
        ("classify photos", "Give the labels"),
        ("classify photos --labels-file none.txt", "Cannot read none.txt"),
        # With the default model, which these must not stop to download.
        ("classify nowhere --labels a,b", "nowhere does not exist"),
        ("classify photos --labels cat", "at least two labels"),
        ("embed photos --out photos", "not empty"),
        ("eval retrieval photos", "needs captions"),
        ("pack photos --out photos/00.jpg/shards", "Not a directory"),
    ],
)
def test_a_mistake_is_one_sentence(command, cause, run, photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    monkeypatch.setattr("mmretrieval.models.names.cached", lambda *_: pytest.fail("looked for a model"))
    outcome = run(*command.split())
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert cause in outcome.err


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mmretrieval", "train", "--help"], capture_output=True, text=True
    )
    assert "--train-data" in done.stdout
    assert not re.findall(r"\| +(numpy|torch|PIL|gradio|faiss|pydantic)$", done.stderr, re.MULTILINE)


def test_every_public_name_exists():
    assert all(callable(getattr(mmretrieval, name)) for name in mmretrieval.__all__)
    for_type_checkers = re.findall(r" as (\w+)$", Path(mmretrieval.__file__).read_text(), re.MULTILINE)
    assert set(for_type_checkers) == set(mmretrieval.__all__) < set(dir(mmretrieval))
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert [name for name in mmretrieval.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_every_imported_package_is_a_dependency():
    def plain(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = set(map(plain, [project["name"], *project["dependencies"], *extras["raw"], *extras["ray"]]))
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "mmretrieval").rglob("*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (\w+)[\w.]*(?:$| import | as )", source, re.MULTILINE))
    providers = packages_distributions()
    foreign = imported - sys.stdlib_module_names
    assert {name for name in foreign if declared.isdisjoint(map(plain, providers.get(name, [name])))} == set()


def test_output_is_utf8_under_any_code_page(photos):
    command = [sys.executable, "-m", "mmretrieval", "pack", photos / "00.jpg", "--out", photos / "猫"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "猫" in done.stdout.decode()


@pytest.mark.skipif(not find_spec("triton"), reason="only torch's builds for GPUs bring it")
def test_a_command_that_loaded_triton_ends_quietly():
    program = "import triton; from mmretrieval.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_documented_examples_run(page, run, open_clip_folder, photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    monkeypatch.setattr("mmretrieval.models.names.PRESETS", {})  # So that these folders stand in for the presets.
    for preset in ("fast", "quality"):
        Path(preset).symlink_to(open_clip_folder)
    for seed in range(40):
        tiny.picture(seed).save(photos / f"{seed:02d}.jpg")
        (photos / f"{seed:02d}.txt").write_text(f"number {seed}")
    text = (ROOT / page).read_text(encoding="utf-8")
    for command in re.findall(r"^mmretrieval (.*)", text, re.MULTILINE):
        outcome = run(*shlex.split(command, comments=True))
        assert (outcome.code, bool(outcome.out)) == (0, True), outcome.err
    [program] = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(program, {})
