"""Large libraries for the index's tests, made without running a model."""

import numpy as np
import pyarrow.parquet

from mmretrieval.data.storage import content_digest
from mmretrieval.encode.model import Model


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def clustered(count, seed=0, dimension=32):
    """Unit vectors in 40 clumps on one side of the sphere, as pictures lie, and the clump of each."""
    centres, draw = np.random.default_rng(99).standard_normal((40, dimension)) + 1, np.random.default_rng(seed)
    clumps = draw.integers(len(centres), size=count)
    return unit(centres[clumps] + 0.7 * draw.standard_normal((count, dimension))), clumps


def write_vectors(folder, vectors, part=0, first=0, **columns):
    """One part in clip-retrieval's layout. Paths are `/pictures/ROW.jpg` unless they are given."""
    for name in ("img_emb", "metadata"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    np.save(folder / f"img_emb/img_emb_{part}.npy", vectors)
    columns = {"image_path": [f"/pictures/{first + row}.jpg" for row in range(len(vectors))], **columns}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / f"metadata/metadata_{part}.parquet")
    return folder


def paths(matches):
    return [copies[0].sample.path for _, copies in matches]


class HashingModel(Model):
    """Passes for a real model, but makes a picture's vector from its digest, so any bytes will do as a picture."""

    def __init__(self, real):
        vars(self).update(vars(real))

    def vector_of(self, digest):
        seed = [*digest, *self.checkpoint.fingerprint.encode()]
        return unit(np.random.default_rng(seed).standard_normal(self.dimension)).astype(np.float16)

    def stream_samples(self, samples, skips):
        return ((sample, self.vector_of(content_digest(sample))) for sample in samples)

    def encode_texts(self, texts, **_):
        return np.array([self.vector_of(text.encode()) for text in texts], np.float32)

    def warm_up(self):
        pass
