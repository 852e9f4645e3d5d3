import logging
import os
import sys
from collections import namedtuple

import hypothesis
import pytest
import tiny

Outcome = namedtuple("Outcome", "code out err")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Tests, and the processes that they start, never touch the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["MMRETRIEVAL_CACHE"] = str(folder)
    return folder


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A cache that starts empty, and is deleted when the test has passed."""
    monkeypatch.setenv("MMRETRIEVAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def open_clip_folder(tmp_path_factory):
    return tiny.save_open_clip(tmp_path_factory.mktemp("models") / "open_clip")


@pytest.fixture(scope="session")
def clip_folder(tmp_path_factory):
    return tiny.save_transformers_clip(tmp_path_factory.mktemp("models") / "clip")


@pytest.fixture(scope="session")
def siglip_folder(tmp_path_factory):
    return tiny.save_siglip(tmp_path_factory.mktemp("models") / "siglip")


@pytest.fixture(scope="session", params=["open_clip", "clip", "siglip"])
def model_folder(request):
    """A tiny model of each kind in turn."""
    return request.getfixturevalue(f"{request.param}_folder")


@pytest.fixture(scope="session")
def model(open_clip_folder):
    from mmretrieval import load_model

    return load_model(open_clip_folder)


@pytest.fixture
def photos(tmp_path):
    """A folder of twelve different pictures, `00.jpg` to `11.jpg`."""
    folder = tmp_path / "photos"
    folder.mkdir()
    for seed in range(12):
        tiny.picture(seed).save(folder / f"{seed:02d}.jpg")
    return folder


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command in this process, and returns its exit code, standard output and standard error."""
    from mmretrieval.cli.main import main

    log = logging.getLogger("mmretrieval")
    for setting in ("handlers", "propagate", "level"):  # `main` changes these.
        monkeypatch.setattr(log, setting, getattr(log, setting))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mmretrieval", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        code = stopped.value.code
        return Outcome(1, out, f"{err}{code}\n") if isinstance(code, str) else Outcome(code or 0, out, err)

    return run
