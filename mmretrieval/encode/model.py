"""A model as users hold it: pictures and text in, unit vectors out."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, tee
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from mmretrieval.data.parallel import batched, map_ahead, readable
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.encode.engines import CheckpointEngine, TorchEngine
from mmretrieval.errors import UnreadableError, UserError
from mmretrieval.files import StrPath
from mmretrieval.models import DEFAULT_MODEL
from mmretrieval.models.additions import Additions
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.devices import choose_device
from mmretrieval.models.names import find_checkpoint
from mmretrieval.progress import progress

if TYPE_CHECKING:
    from mmretrieval.data.pictures import PictureLike
    from mmretrieval.models.dual_encoder import DualEncoder

log = logging.getLogger(__name__)

P = TypeVar("P", bound="PictureLike")
Outcome = np.ndarray | UnreadableError

MAX_TEXT_LENGTH = 10_000
"""Characters of a text that are tokenized. It is far more than any model's context holds."""
_TEXTS_AT_ONCE = 8192


class Model:
    """Made by `load_model`. Several threads may use one model."""

    def __init__(self, name: str, engine: CheckpointEngine | TorchEngine, checkpoint: Checkpoint | None = None) -> None:
        self.name = name
        self.spec = engine.spec
        self._engine = engine
        self._checkpoint = checkpoint

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, *, device: str | None = None, exact: bool = False, int8: bool = True
    ) -> Self:
        return cls(
            checkpoint.name, CheckpointEngine(checkpoint, choose_device(device), exact=exact, int8=int8), checkpoint
        )

    @classmethod
    def from_encoder(cls, encoder: "DualEncoder", *, exact: bool = False, additions: Additions | None = None) -> Self:
        """A view of a torch model, to evaluate it while it trains. The caller puts it in evaluation mode."""
        return cls("in training", TorchEngine(encoder, exact=exact, additions=additions))

    @property
    def checkpoint(self) -> Checkpoint:
        if self._checkpoint is None:
            raise UserError("This model exists only in memory; save it and load the folder first.")
        return self._checkpoint

    @property
    def dimension(self) -> int:
        return self.spec.dimension

    def encode_images(self, pictures: "Iterable[PictureLike]") -> np.ndarray:
        """Paths, PIL images or files' bytes to float32 unit vectors [n, dimension]. An unreadable one is an error."""
        if isinstance(pictures, str | bytes | os.PathLike) or not isinstance(pictures, Iterable):
            raise TypeError("encode_images takes a list of pictures; write [picture] for one.")
        from mmretrieval.encode.pixels import worth_workers

        pictures, vectors = list(pictures), []
        for _, result in self._encode_each(pictures, in_workers=worth_workers(pictures)):
            if isinstance(result, UnreadableError):
                raise result
            vectors.append(result)
        return np.array(vectors, dtype=np.float32).reshape(-1, self.dimension)

    def encode_samples(self, samples: Sequence[Sample], skips: Skips) -> tuple[list[Sample], np.ndarray]:
        """The readable samples, and their vectors [n, dimension]."""
        encoded = list(self.stream_samples(samples, skips))
        skips.finish(len(encoded))
        return [sample for sample, _ in encoded], np.array([vector for _, vector in encoded])

    def stream_samples(self, samples: Iterable[Sample], skips: Skips) -> Iterator[tuple[Sample, np.ndarray]]:
        """Each readable sample with its vector, in order and in bounded memory. A list gets a progress bar."""
        return readable(self._encode_each(samples, in_workers=True), skips)

    def encode_texts(self, texts: Iterable[str], *, quiet: bool = False) -> np.ndarray:
        """Texts to float32 unit vectors [n, dimension]. Logs their `caveats`, unless it is to be `quiet`."""
        if isinstance(texts, str):
            raise TypeError("encode_texts takes a list of texts; write [text] for one.")
        texts = list(texts)
        vectors = np.empty((len(texts), self.dimension), dtype=np.float32)
        tower = self._engine.text
        # Batches of similar length leave little padding to compute.
        order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
        many = len(texts) > tower.batch_size
        padding, unpadded = self._tokenize([""])[0, -1] if many else -1, []  # It spares tokenizing the rest again.
        for rows in batched(progress("Texts", order, unit="texts") if many else order, tower.batch_size):
            tokens = self._tokenize([texts[row] for row in rows])
            vectors[rows] = tower(tokens)
            unpadded += [texts[row] for row in compress(rows, (tokens[:, -2:] != padding).any(axis=1))]
        for caveat in () if quiet else self._caveats(texts, unpadded):
            log.warning("%s", caveat)
        return vectors

    def caveats(self, texts: Sequence[str]) -> list[str]:
        """What a person should be told about how this model reads these texts."""
        return self._caveats(texts, texts)

    def warm_up(self) -> None:
        """Loads both towers now, so that no later call has to wait for one."""
        _ = self._engine.image, self._engine.text

    def _caveats(self, texts: Sequence[str], perhaps_cut: Sequence[str]) -> list[str]:
        found = []
        if self.spec.english_only and (foreign := next(filter(_has_other_script, texts), None)):
            found.append(
                f"The model {self.name} understands only English, so its results for {foreign[:40]!r} mean little; "
                "the model quality is multilingual."
            )
        if cut := sum(map(self._count_cut, batched(perhaps_cut, _TEXTS_AT_ONCE))):
            which = "the text" if len(texts) == 1 else f"{cut:,} of the {len(texts):,} texts"
            found.append(f"The model reads {self.spec.context_length} tokens, so the end of {which} is ignored.")
        return found

    def _tokenize(self, texts: Sequence[str]) -> np.ndarray:
        return self._engine.text.tokenize(tokenizable(texts))

    def _count_cut(self, texts: Sequence[str]) -> int:
        """A text has filled the context if one more word changes none of its tokens."""
        long = [text for text in texts if len(text.encode(errors="replace")) > self.spec.context_length - 2]
        if not long:
            return 0
        return int((self._tokenize(long) == self._tokenize([f"{text} x" for text in long])).all(axis=1).sum())

    def _encode_each(self, pictures: Iterable[P], *, in_workers: bool) -> Iterator[tuple[P, Outcome]]:
        """Decoding runs ahead of the model on all cores, and the model on as many batches at once as it can use."""
        from mmretrieval.encode.pixels import load_pixels

        def encode(batch: list[tuple[P, Outcome]]) -> list[tuple[P, Outcome]]:
            decoded = [pixels for _, pixels in batch if isinstance(pixels, np.ndarray)]
            vectors = iter(tower(decoded) if decoded else ())
            return [(picture, next(vectors) if isinstance(result, np.ndarray) else result) for picture, result in batch]

        tower = self._engine.image
        total = len(pictures) if isinstance(pictures, Sequence) else None
        batch_size = min(tower.batch_size, -(-total // tower.workers)) if total else tower.batch_size
        kept, sent = tee(pictures)
        loaded = zip(kept, load_pixels(sent, self.spec.preprocess, tower, total, in_workers=in_workers), strict=True)
        with progress("Pictures", total=total, unit="pictures", disable=not total) as bar:
            for results in map_ahead(encode, batched(loaded, batch_size), tower.workers):
                bar.update(len(results))
                yield from results


ModelLike = Model | StrPath


def load_model(
    model: ModelLike = DEFAULT_MODEL, *, device: str | None = None, exact: bool = False, int8: bool = True
) -> Model:
    """Loads `quality`, `fast`, an open_clip `ARCH/TAG` or `hf-hub:` name, a transformers id, or a model folder.

    `exact` runs it in float32 in its own library, on pictures decoded whole. `int8=False` also runs it there, but in
    the hardware's half precision if it has one. A `Model` is returned as it is.
    """
    if isinstance(model, Model):
        return model
    return Model.from_checkpoint(find_checkpoint(model), device=device, exact=exact, int8=int8)


def tokenizable(texts: Iterable[str]) -> list[str]:
    """Bounded in length, and free of the lone surrogates that stand for odd bytes, which tokenizers refuse."""
    return [text[:MAX_TEXT_LENGTH].encode(errors="replace").decode() for text in texts]


def _has_other_script(text: str) -> bool:
    letters = (char for char in text[:MAX_TEXT_LENGTH] if char.isalpha() and char > "ʯ")
    return not text.isascii() and any("LATIN" not in unicodedata.name(char, "") for char in letters)
