"""Building a model's two towers, each in the quickest precision that proves faithful on this processor."""

import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from mmretrieval.data.parallel import core_count
from mmretrieval.encode.cpu import calibration, extract
from mmretrieval.encode.cpu.dense import Dense
from mmretrieval.encode.cpu.forward import image_forward, text_forward
from mmretrieval.encode.cpu.graph import Graph, Value
from mmretrieval.encode.cpu.int8 import Int8Dense
from mmretrieval.encode.cpu.runtime import EMBEDDINGS_FILE, GRAPH_FILE, CpuImageTower, CpuTextTower, open_session
from mmretrieval.encode.cpu.tokenizer import Tokenizer
from mmretrieval.encode.cpu.tokenizer_export import export_tokenizer
from mmretrieval.encode.cpu.weights import UnsupportedError
from mmretrieval.encode.torch_towers import TorchImageTower, TorchTextTower
from mmretrieval.errors import reason
from mmretrieval.files import remove
from mmretrieval.models.dual_encoder import DualEncoder

log = logging.getLogger(__name__)

MEAN_COSINE = 0.998
WORST_COSINE = 0.99
"""What a graph must reach against the model's own library in float32, on inputs that it was not calibrated on."""

Forward = Callable[[Dense], Value]


def build_towers(encoder: DualEncoder, folder: Path) -> dict[str, str | None]:
    """Writes `folder/image` and `folder/text`. Returns each one's precision, or None if it has to stay in torch."""
    precisions: dict[str, str | None] = {}
    for name, noun, build in (("image", "pictures", _build_image), ("text", "text", _build_text)):
        (folder / name).mkdir(parents=True)
        try:
            precisions[name], cosine = build(encoder, folder / name)
            log.info("  For %s: %s, at a cosine of %.4f to the original.", noun, precisions[name], cosine)
        except (OSError, sqlite3.OperationalError, MemoryError):
            raise  # The machine is at fault, and the cache must not remember that as a fact about the model.
        except Exception as error:  # Whatever an unforeseen architecture trips over, its own library can still run it.
            precisions[name] = None
            remove(folder / name)
            log.info("  For %s: torch, in floating point, because %s.", noun, reason(error))
    return precisions


def _build_image(encoder: DualEncoder, folder: Path) -> tuple[str, float]:
    patches, tower = extract.image_tower(encoder)
    preprocess = encoder.preprocess
    calibrating, checking = calibration.pictures(preprocess)
    forward = partial(image_forward, patches=patches, tower=tower, preprocess=preprocess)
    return _first_faithful(
        _write_graphs(forward, calibrating[:, None], folder, {"tokens": str(len(tower.positions))}),
        run=lambda: CpuImageTower(folder, preprocess)(list(checking)),
        expected=TorchImageTower(encoder, exact=True)(list(checking)),
    )


def _build_text(encoder: DualEncoder, folder: Path) -> tuple[str, float]:
    embeddings, tower = extract.text_tower(encoder)
    export_tokenizer(encoder.tokenizer, encoder.context_length, folder)
    tokenizer, texts = Tokenizer(folder), (*calibration.CALIBRATION_TEXTS, *calibration.CHECK_TEXTS)
    tokens = encoder.tokenize(texts)
    if not np.array_equal(np.concatenate([tokenizer([text]) for text in texts]), tokens):
        raise UnsupportedError("its tokenizer could not be reproduced")
    np.save(folder / EMBEDDINGS_FILE, embeddings.astype(np.float16))

    calibrating, checking = np.split(tokens, [len(calibration.CALIBRATION_TEXTS)])
    lengths = tokenizer.lengths(calibrating) if tower.causal else [None] * len(calibrating)
    inputs = [embeddings[row[None, :length]] for row, length in zip(calibrating, lengths, strict=True)]
    return _first_faithful(
        _write_graphs(partial(text_forward, tower=tower), inputs, folder, {"causal": str(tower.causal)}),
        run=lambda: CpuTextTower(folder)(checking),
        expected=TorchTextTower(encoder, exact=True)(checking),
    )


def _first_faithful(graphs: Iterator[str], run: Callable[[], np.ndarray], expected: np.ndarray) -> tuple[str, float]:
    for precision in graphs:
        cosines = (run() * expected).sum(axis=1)
        if cosines.mean() >= MEAN_COSINE and cosines.min() >= WORST_COSINE:
            return precision, float(cosines.mean())
        log.info("  In %s, a cosine of %.4f (at worst %.4f) is too low.", precision, cosines.mean(), cosines.min())
    raise UnsupportedError("no graph matched it")


def _write_graphs(forward: Forward, inputs: Iterable[np.ndarray], folder: Path, facts: dict[str, str]) -> Iterator[str]:
    """Writes the tower's graph again and again, each time slower and safer, and yields the name of its precision."""
    file = folder / GRAPH_FILE
    normed = _observe(forward, inputs, file)
    precisions: dict[str, Callable[[Graph], Dense]] = {
        "int8": partial(Int8Dense, normed=normed, cautious=False),
        "cautious int8": partial(Int8Dense, normed=normed, cautious=True),
        "float32": Dense,
    }
    for precision, make_dense in precisions.items():
        dense = make_dense(Graph(file))
        dense.graph.save([forward(dense)], facts)
        yield precision


def _observe(forward: Forward, inputs: Iterable[np.ndarray], file: Path) -> list[np.ndarray]:
    """What each norm puts out for these inputs, as float16 [tokens, width]."""
    dense = Dense(Graph(file))
    forward(dense)
    dense.graph.save(dense.normed, {})
    session = open_session(file, threads=core_count())
    runs = [[values[0].astype(np.float16) for values in session.run(None, {"input": one})] for one in inputs]
    return [np.concatenate(values) for values in zip(*runs, strict=True)]
