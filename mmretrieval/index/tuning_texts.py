"""Text queries to tune a search on: everyday subjects, longer descriptions, and a library's own captions."""

import random
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from mmretrieval.cache import cached
from mmretrieval.data import embeddings
from mmretrieval.encode.model import Model
from mmretrieval.encode.subjects import load_subjects

_SENTENCES = 200
_IMPORTED = 256
_ACTORS = (
    *("a dog", "two puppies", "a black cat", "a little girl", "a boy in a blue shirt", "an old man", "a baby"),
    *("a woman with a hat", "three friends", "a cyclist", "a horse", "a flock of birds", "a family", "a climber"),
    *("a musician", "a worker in a helmet", "a bride", "a red car", "an elephant", "a surfer", "a chef", "children"),
)
_SCENES = (
    *("on the beach", "running through tall grass", "in the snow", "sitting on a bench", "at night", "in the rain"),
    *("in a busy street", "jumping into a lake", "asleep indoors", "in front of a brick wall", "at a market"),
    *("on a mountain top", "eating lunch", "seen from above", "playing with a ball", "in a forest", "on a stage"),
)


def text_queries(model: Model, sources: Iterable[str]) -> np.ndarray:
    """Unit vectors [n, dimension] of the fixed texts, and of captions that came with a source's ready-made vectors."""
    if not model.spec.answers_text:
        return np.empty((0, model.dimension), np.float32)
    texts = random.Random(0).sample([f"{actor} {scene}" for actor in _ACTORS for scene in _SCENES], _SENTENCES)

    def write(entry: Path) -> None:
        entry.write_bytes(model.encode_texts(texts).tobytes())

    def read(entry: Path) -> np.ndarray:
        return np.fromfile(entry, np.float32).reshape(len(texts), model.dimension)

    folders = [Path(source) for source in sources if embeddings.is_embeddings(Path(source))][:4]
    imported = (embeddings.some_text_vectors(folder, _IMPORTED // len(folders), model.dimension) for folder in folders)
    sentences = cached("queries", (model.checkpoint.fingerprint, texts), write, read)
    return np.concatenate([load_subjects(model).vectors, sentences, *imported])
