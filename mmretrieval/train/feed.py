"""From the stream's draws to batches of tensors, prepared ahead of the model."""

import random
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice, tee
from pathlib import Path

import numpy as np
import torch

from mmretrieval.cache import GIB, cached
from mmretrieval.data.parallel import batched, map_ahead
from mmretrieval.data.workers import map_in_workers
from mmretrieval.encode.cpu.tokenizer import Tokenizer
from mmretrieval.encode.cpu.tokenizer_export import export_tokenizer
from mmretrieval.encode.cpu.weights import UnsupportedError
from mmretrieval.encode.engines import ENGINE_VERSION
from mmretrieval.errors import UnreadableError, UserError
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.train.examples import Example, Loader
from mmretrieval.train.pairs import Batch
from mmretrieval.train.stream import Position, Stream

_MAX_MISSES = 10_000
_MAX_AHEAD = 2048
_CHUNK = 32


@dataclass(frozen=True)
class Feed:
    loader: Loader
    encoder: DualEncoder
    held_out: Collection[int] = ()
    """The ids of pictures that must not be trained on."""

    def steps(
        self, stream: Stream, position: Position | None, micro_batch: int
    ) -> Generator[tuple[list[Batch], Position], None, None]:
        """Each step's micro-batches, with the position after them. For a GPU, a thread gathers the next step's."""

        def gather(_: int) -> tuple[list[Batch], Position]:
            batches = []
            for chunk in batched(islice(examples, self.loader.recipe.batch_size), micro_batch):
                batches.append(self.collate([example for example, _ in chunk]))
            return batches, chunk[-1][1]

        with closing(self._examples(stream, position)) as examples:
            yield from map(gather, count()) if self.encoder.device.type == "cpu" else map_ahead(gather, count(), 1)

    def collate(self, examples: Sequence[Example]) -> Batch:
        pinned, pictures = self.encoder.device.type == "cuda", [example.pixels for example in examples]
        pixels = torch.empty((sum(map(len, pictures)), *pictures[0].shape[1:]), dtype=torch.uint8, pin_memory=pinned)
        np.concatenate(pictures, out=pixels.numpy())
        if ready := [example.tokens for example in examples if example.tokens is not None]:
            tokens = np.concatenate(ready)
        elif texts := [text for example in examples for text in example.texts]:
            tokens = self.encoder.tokenize(texts)
        else:
            tokens = np.empty((0, self.encoder.context_length), np.int64)
        # Texts are the same if the model reads them the same. The products wrap around, which makes a fine hash.
        factors = np.frombuffer(random.Random(0).randbytes(8 * tokens.shape[1]), np.int64) | 1
        arrays = (
            tokens,
            np.array([picture for example in examples for picture in example.picture_ids], np.int64),
            tokens @ factors,
            np.array(list(map(len, pictures))),
            np.array([len(example.texts) for example in examples]),
            np.array([example.group for example in examples]),
            np.array([example.margin for example in examples], np.float32),
        )
        return Batch(pixels, *map(torch.from_numpy, arrays))

    def _examples(self, stream: Stream, position: Position | None) -> Generator[tuple[Example, Position], None, None]:
        """The usable ones, in order."""
        recipe, misses = self.loader.recipe, 0
        draws, sent = tee(stream.draws(position))
        results = map_in_workers(
            self.loader,
            ((draw.sample, draw.seed) for draw in sent),
            workers=1 if recipe.workers == 0 else recipe.workers,
            chunk=min(_CHUNK, recipe.batch_size),
            ahead=0 if self.encoder.device.type == "cpu" else min(recipe.batch_size, _MAX_AHEAD),
            name=lambda job: job[0].path,
        )
        with closing(results):
            for draw, result in zip(draws, results, strict=True):
                if isinstance(result, Example) and any(picture in self.held_out for picture in result.picture_ids):
                    result = UnreadableError(draw.sample.path, "it is a copy of a validation picture")
                if isinstance(result, Example):
                    misses = 0
                    yield result, draw.position
                    continue
                stream.skips.add_error(result)
                misses += 1
                if misses > min(20 * stream.size, _MAX_MISSES):
                    raise UserError(f"No training picture can be used (the last: {result.reason}); check --train-data.")


def portable_tokenizer(start: Checkpoint, encoder: DualEncoder) -> Path | None:
    """A GPU takes captions faster than one process can tokenize them. None if the workers cannot have a copy."""

    def write(entry: Path) -> None:
        entry.mkdir()
        export_tokenizer(encoder.tokenizer, encoder.context_length, entry)

    def read(entry: Path) -> Path:
        Tokenizer(entry)
        return entry

    try:
        return cached("tokenizers", (start.fingerprint, ENGINE_VERSION), write, read, limit=GIB)
    except UnsupportedError:
        return None
