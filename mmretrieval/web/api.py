"""The JSON endpoints, under `/api`."""

from typing import Annotated

from fastapi import FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.telemetry import TelemetryConfig

from mmretrieval.errors import UnreadableError, UserError
from mmretrieval.web.library import Library, NoSuchPictureError
from mmretrieval.web.messages import (
    ClassifyAnswer,
    ClassifyRequest,
    EmbedAnswer,
    EmbedRequest,
    Health,
    Refusal,
    SearchAnswer,
    SearchRequest,
    legible,
    refusal,
)
from mmretrieval.web.thumbnails import Rendition, Size

NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_api(library: Library) -> FastAPI:
    api = FastAPI(
        title="mmretrieval",
        openapi_url="/api/openapi.json",
        docs_url=None,  # Both viewers load their scripts from another host.
        redoc_url=None,
        telemetry=NO_TELEMETRY,
        responses={"4XX": {"model": Refusal, "description": "A refusal"}},
        exception_handlers={UserError: _user_error, RequestValidationError: _invalid_request},
    )

    @api.post("/api/search")
    def search(request: SearchRequest) -> SearchAnswer:
        """The best matches for a text, a picture, or both, best first."""
        return library.search(request)

    @api.post("/api/classify")
    def classify(request: ClassifyRequest) -> ClassifyAnswer:
        """The likeliest labels for a picture, best first."""
        return library.classify(request)

    @api.post("/api/embed")
    def embed(request: EmbedRequest) -> EmbedAnswer:
        """A unit vector for each text and each picture."""
        return library.embed(request)

    @api.get("/api/pictures/{picture_id}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    def picture(picture_id: int, size: Size = "large", if_none_match: Annotated[str, Header()] = "") -> Response:
        """An indexed picture as an upright JPEG."""
        try:
            rendition = Rendition.of(library.sample(picture_id), size)
            # The browser must ask each time: tomorrow this address may belong to another index.
            headers = {"ETag": rendition.etag, "Cache-Control": "private, no-cache"}
            if if_none_match == rendition.etag:
                return Response(status_code=304, headers=headers)
            return Response(library.jpeg(rendition), media_type="image/jpeg", headers=headers)
        except (NoSuchPictureError, UnreadableError) as error:
            return refuse(404, str(error))

    @api.get("/api/health")
    def health() -> Health:
        """How many pictures the index holds, and its model."""
        return library.health()

    return api


def refuse(status: int, sentence: str) -> Response:
    return JSONResponse({"detail": legible(sentence)}, status)


async def _user_error(_: Request, error: UserError) -> Response:
    return refuse(400, str(error))


async def _invalid_request(_: Request, error: RequestValidationError) -> Response:
    return refuse(422, refusal(error.errors()))
