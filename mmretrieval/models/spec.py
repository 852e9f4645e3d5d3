"""What there is to know about a model without loading it."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Preprocess:
    """How a checkpoint expects its pictures."""

    height: int
    width: int
    fit: Literal["crop", "squash", "pad"]
    resample: int
    """A `PIL.Image.Resampling` value."""
    mean: list[float]
    std: list[float]
    short_side: int | None = None
    """For `crop`: the size of the shorter side before cropping. None: just large enough to cover the frame."""
    floor_offset: bool = False
    """For `crop`: transformers rounds the crop's offset down, and open_clip to the nearest even number."""
    fill: int = 0

    @property
    def decode_at_least(self) -> int:
        """How far a large picture may shrink before it is resized. Any further, and its vector moves noticeably."""
        return 2 * max(self.height, self.width, self.short_side or 0)


@dataclass(frozen=True)
class ModelSpec:
    dimension: int
    logit_scale: float
    """What cosines are multiplied by before a softmax: the inverse of the temperature."""
    context_length: int
    english_only: bool
    preprocess: Preprocess
    answers_text: bool = True
    """False for a model that was tuned to compare pictures only."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**{**fields, "preprocess": Preprocess(**fields["preprocess"])})
