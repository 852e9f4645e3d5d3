"""What a client may ask, within which limits, and what it gets back. The page and the API share all of it."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Annotated, Any

from pydantic import Base64Bytes, BaseModel, BeforeValidator, ConfigDict, Field

from mmretrieval.search.classify import Guess
from mmretrieval.search.hits import Hit

MAX_REQUEST_BYTES = 40_000_000
MAX_TEXT_LENGTH = 1_000
MAX_RESULTS = 1_000
MAX_LABELS = 200
MAX_TERMS = 16


def legible(text: str) -> str:
    """Spells out a file name's bytes that are not UTF-8, which no response can carry."""
    return text.encode(errors="backslashreplace").decode()


def refusal(errors: Sequence[Any]) -> str:
    """The first of pydantic's errors as a sentence. It leaves out the input, which may be huge."""
    field = ".".join(str(part) for part in errors[0]["loc"] if part != "body") or "request"
    return legible(f"{field}: {errors[0]['msg']}.")


Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
Vector = Annotated[list[float], Field(max_length=16_384)]
Legible = Annotated[str, BeforeValidator(legible)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class PictureRequest(Strict):
    image: Base64Bytes | None = Field(default=None, description="A picture's file in base64. Never a path or a URL.")
    like: int | None = Field(default=None, description="The id of an indexed picture.")
    vector: Vector | None = Field(default=None, description="A vector from the index's model.")


class SearchRequest(PictureRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "a red bicycle", "top": 3}]})

    text: Text = ""
    avoid: list[Text] = Field(default=[], max_length=MAX_TERMS, description="What the pictures should not show.")
    folder: Text | None = Field(default=None, description="Only pictures in or below this folder.")
    since: date | None = Field(default=None, description="Only pictures taken on or after this day.")
    until: date | None = Field(default=None, description="Only pictures taken on or before this day.")
    tags: list[Text] = Field(default=[], max_length=MAX_TERMS, description="Only pictures with all of these tags.")
    marks: bool = Field(default=True, description="Whether this query's marks refine it.")
    top: int = Field(default=10, ge=1, le=MAX_RESULTS)


class MarkRequest(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"query": "a red bicycle", "id": 1, "good": True}]})

    query: Text | int = Field(description="The text that was searched for, or the id of the picture.")
    id: int = Field(description="The result.")
    good: bool | None = Field(description="null takes a mark back.")


class ClassifyRequest(PictureRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"like": 1, "labels": ["cat", "dog"]}]})

    labels: list[Text] = Field(max_length=MAX_LABELS, description="Labels or whole prompts.")
    templates: list[Text] = Field(
        default=[], max_length=10, description="Prompts with {} for the label; they are averaged."
    )
    top: int = Field(default=10, ge=1, le=MAX_LABELS)


class EmbedRequest(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"texts": ["a red bicycle"]}]})

    texts: list[Text] = Field(default=[], max_length=256)
    images: list[Base64Bytes] = Field(default=[], max_length=32, description="Pictures' files in base64.")


class Result(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: int
    path: Legible
    score: float | None = Field(description="The cosine between the query and the picture.")
    captions: list[Legible]
    label: Legible | None
    taken: str | None = Field(description="The camera's local time, as 2019-06-30T14:05:00.")
    tags: list[Legible]
    copies: list[Legible] = Field(description="The paths of other files with the same content.")


def as_results(hits: Iterable[Hit]) -> list[Result]:
    return [Result.model_validate(hit) for hit in hits]


class _Answer(BaseModel):
    notices: list[Legible] = Field(default=[], description="What a person should know about this answer.")


class SearchAnswer(_Answer):
    hits: list[Result]
    good_match: bool | None = Field(default=None, description="False if nothing in the library matches well.")


class ClassifyAnswer(_Answer):
    guesses: list[Guess]


class EmbedAnswer(_Answer):
    texts: list[list[float]]
    images: list[list[float]]


class Folder(BaseModel):
    path: Legible
    name: Legible
    count: int


class Choices(BaseModel):
    folders: list[Folder]
    tags: list[Legible]


class Upload(BaseModel):
    vectors: dict[str, list[float]] = Field(description="By the fingerprint of each model that is served.")
    preview: str


class Indexing(BaseModel):
    done: int = 0
    total: int = 0
    failure: Legible | None = None


class Health(BaseModel):
    name: Legible
    count: int
    model: Legible
    dimension: int
    answers_text: bool = Field(description="False for a model that was tuned to compare pictures only.")
    indexing: Indexing | None = Field(description="How far `demo` is, until it has finished.")


class Refusal(BaseModel):
    detail: str
