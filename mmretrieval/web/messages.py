"""What a client may ask, within which limits, and what it gets back. The page and the API share all of it."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Base64Bytes, BaseModel, BeforeValidator, ConfigDict, Field

from mmretrieval.search.classify import Guess

MAX_REQUEST_BYTES = 40_000_000
MAX_TEXT_LENGTH = 1_000
MAX_RESULTS = 1_000
MAX_LABELS = 200


def legible(text: str) -> str:
    """Spells out a file name's bytes that are not UTF-8, which no response can carry."""
    return text.encode(errors="backslashreplace").decode()


def refusal(errors: Sequence[Any]) -> str:
    """The first of pydantic's errors as a sentence. It leaves out the input, which may be huge."""
    field = ".".join(str(part) for part in errors[0]["loc"] if part != "body") or "request"
    return legible(f"{field}: {errors[0]['msg']}.")


Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
Legible = Annotated[str, BeforeValidator(legible)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class PictureRequest(_Request):
    image: Base64Bytes | None = Field(default=None, description="A picture's file in base64. Never a path or a URL.")
    like: int | None = Field(default=None, description="The id of an indexed picture.")
    vector: list[float] | None = Field(default=None, description="A vector from the index's model.")


class SearchRequest(PictureRequest):
    text: Text = ""
    top: int = Field(default=10, ge=1, le=MAX_RESULTS)


class ClassifyRequest(PictureRequest):
    labels: list[Text] = Field(max_length=MAX_LABELS, description="Labels or whole prompts.")
    templates: list[Text] = Field(
        default=[], max_length=10, description="Prompts with {} for the label; they are averaged."
    )
    top: int = Field(default=10, ge=1, le=MAX_LABELS)


class EmbedRequest(_Request):
    texts: list[Text] = Field(default=[], max_length=256)
    images: list[Base64Bytes] = Field(default=[], max_length=32, description="Pictures' files in base64.")


class Result(BaseModel):
    id: int
    path: Legible
    score: float | None = Field(default=None, description="The cosine between the query and the picture.")
    captions: list[Legible]
    label: Legible | None
    copies: list[Legible] = Field(default=[], description="The paths of other files with the same content.")


class _Answer(BaseModel):
    notices: list[Legible] = Field(
        default=[], description="What a person should know about how the model read the text."
    )


class SearchAnswer(_Answer):
    hits: list[Result]


class ClassifyAnswer(_Answer):
    guesses: list[Guess]


class EmbedAnswer(_Answer):
    texts: list[list[float]]
    images: list[list[float]]


class Health(BaseModel):
    count: int
    model: Legible
    dimension: int


class Refusal(BaseModel):
    detail: str
