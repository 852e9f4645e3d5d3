"""The stream of samples: its order, its ranks, its mixing, and where its shards come from."""

import gzip
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import fsspec
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmretrieval.data.sample import Location, Sample, Skips
from mmretrieval.data.sources import read_samples
from mmretrieval.data.storage import read_bytes
from mmretrieval.errors import UserError
from mmretrieval.train.corpus import WINDOW, Corpus
from mmretrieval.train.plan import Plan
from mmretrieval.train.recipe import load_recipe
from mmretrieval.train.stream import Stream
from mmretrieval.train.team import Team

shard_sizes = st.lists(st.integers(0, 5), min_size=1, max_size=20).filter(any)


def corpus_of(sizes, name="a"):
    pieces = [
        [Sample(f"{name}/{shard}/{number}", Location("")) for number in range(size)] for shard, size in enumerate(sizes)
    ]
    return Corpus(pieces, [], sum(sizes))


def paths(draws, count):
    return [draw.sample.path for draw in islice(draws, count)]


def plan_for(train, val=None, **settings):
    return Plan.make(load_recipe(**settings), Team(torch.device("cpu")), train, val, None)


@given(shard_sizes, st.integers())
def test_each_epoch_holds_each_sample_once(sizes, seed):
    corpus = corpus_of(sizes)
    draws = Stream([corpus], [1], seed, Skips()).draws()
    for _ in range(3):
        assert sorted(paths(draws, corpus.size)) == sorted(sample.path for piece in corpus.pieces for sample in piece)


def test_the_order_changes_with_the_epoch_and_the_seed():
    first, other = (Stream([corpus_of([30])], [1], seed, Skips()).draws() for seed in (0, 1))
    assert len({tuple(paths(draws, 30)) for draws in (first, first, other)}) == 3


@given(
    st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=20), min_size=1, max_size=2),
    st.integers(1, 3),
    st.integers(0, 60),
)
def test_a_stream_resumes_from_any_draw(corpora, ranks, cut):
    stream = Stream(list(map(corpus_of, corpora, "ab")), [2, 1], 0, Skips(), ranks - 1, ranks)
    unbroken = list(islice(stream.draws(), cut + 30))
    assert list(islice(stream.draws(unbroken[cut].position), 29)) == unbroken[cut + 1 :]


@given(st.integers(1, 9), st.integers(2, 5))
def test_ranks_deal_out_one_shard_as_one_rank_would_read_it(size, ranks):
    streams = [Stream([corpus_of([size])], [1], 0, Skips(), rank, ranks) for rank in range(ranks)]
    dealt = zip(*(paths(stream.draws(), 12) for stream in streams), strict=True)
    alone = Stream([corpus_of([size])], [1], 0, Skips())
    assert [path for turn in dealt for path in turn] == paths(alone.draws(), 12 * ranks)


def test_ranks_with_many_shards_read_different_ones():
    streams = [Stream([corpus_of([3] * 16)], [1], 0, Skips(), rank, 2) for rank in range(2)]
    first, second = ({path.split("/")[1] for path in paths(stream.draws(), 24)} for stream in streams)
    assert len(first) == len(second) == 8
    assert not first & second


def test_sources_mix_by_weight_in_every_batch_and_by_size_without_weights(tmp_path):
    source = [tiny.write_colour_shard(tmp_path / f"{count}.tar", count, count) for count in (4, 12)]
    val = tiny.write_colour_shard(tmp_path / "val.tar", 2, 100)
    for weights, from_small in (([3, 1], 12), (None, 4)):
        draws = plan_for(source, val, train_weights=weights).stream.draws()
        for _ in range(3):
            assert sum("/4.tar/" in path for path in paths(draws, 16)) == from_small
    with pytest.raises(UserError, match="1 weights for 2 training sources"):
        plan_for(source, val, train_weights=[1])


def test_a_part_is_held_out_and_the_samples_are_counted(tmp_path):
    plan = plan_for(tiny.write_colour_shard(tmp_path / "a.tar", 100), batch_size=20, epochs=2)
    held = {sample.path for sample in plan.validation.samples}
    assert (len(held), plan.stream.size, plan.steps) == (10, 90, 9)
    assert not held & set(paths(plan.stream.draws(), 180))
    assert plan.validation_steps == [0, 1, 3, 4, 6, 7, 9]
    few = (plan_for(tiny.write_colour_shard(tmp_path / f"{size}.tar", size)) for size in (4, 20, 50))
    assert [len(plan.validation.samples) for plan in few] == [2, 5, 8]


def test_sources_that_cannot_be_trained_on_are_refused(tmp_path, photos):
    shard = tiny.write_colour_shard(tmp_path / "a.tar", 8)
    cut = tmp_path / "cut.tar"
    cut.write_bytes(shard.read_bytes()[:6144])
    for train, val, message in (
        (photos, None, "needs captions"),
        (shard, shard, "only validation pictures"),
        (cut, None, "cut.tar is cut off"),
        (tiny.write_tar(tmp_path / "empty.tar", {}), None, "no pictures"),
        (f"pipe:touch {tmp_path}/ran", None, "not a local path"),
    ):
        with pytest.raises(UserError, match=message):
            plan_for(train, val)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`, with `many.tar` under every name below /many/. Yields its URL and the downloads so far."""
    downloads = Counter()

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return super().translate_path("/many.tar" if path.startswith("/many/") else path)

        def log_request(self, *_):
            downloads[self.path] += self.command == "GET"

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", downloads
        http.shutdown()


def test_a_hundred_thousand_shards_start_after_a_few_downloads(tmp_path, server):
    url, downloads = server
    local = read_samples(tiny.write_colour_shard(tmp_path / "many.tar", 10), Skips())
    plan = plan_for(url + "/many/{00000..99999}.tar")
    assert plan.stream.size + len(plan.validation.samples) == 1_000_000
    assert {read_bytes(draw.sample) for draw in islice(plan.stream.draws(), 40)} == set(map(read_bytes, local))
    assert len(downloads) <= 3 * WINDOW
    assert set(downloads.values()) == {1}


def test_a_missing_or_cut_download_is_named(tmp_path, server):
    url, _ = server
    (tmp_path / "cut.tar").write_bytes(tiny.write_colour_shard(tmp_path / "a.tar", 8).read_bytes()[:6144])
    with pytest.raises(UserError, match=r"Cannot fetch .*gone.tar \(404"):
        plan_for(f"{url}/gone.tar")
    with pytest.raises(UserError, match=r"cut.tar is cut off"):
        plan_for(f"{url}/cut.tar")


def test_an_object_store_is_globbed_and_its_gzipped_shards_are_read(tmp_path):
    for number in range(2):
        shard = tiny.write_colour_shard(tmp_path / "a.tar", 5, 5 * number)
        fsspec.filesystem("memory").pipe(f"/bucket/{number}.tar.gz", gzip.compress(shard.read_bytes()))
    corpus = Corpus.open(["memory://bucket/*.tar.gz"], Skips())
    assert len(set(map(read_bytes, corpus.known))) == corpus.size == 10
