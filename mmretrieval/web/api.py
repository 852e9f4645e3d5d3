"""The JSON endpoints, under `/api`."""

from base64 import b64encode
from collections.abc import Mapping
from importlib.metadata import version
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.telemetry import TelemetryConfig
from fastapi_offline import FastAPIOffline

from mmretrieval.errors import UnreadableError, UserError
from mmretrieval.web.library import Libraries, Library, NoSuchPictureError
from mmretrieval.web.messages import (
    MAX_TEXT_LENGTH,
    Choices,
    ClassifyAnswer,
    ClassifyRequest,
    EmbedAnswer,
    EmbedRequest,
    Health,
    MarkRequest,
    Refusal,
    SearchAnswer,
    SearchRequest,
    Upload,
    legible,
    refusal,
)
from mmretrieval.web.thumbnails import Rendition, Size, as_jpeg

NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}

_IndexName = Annotated[str, Query(max_length=MAX_TEXT_LENGTH, description="Which of two indexes. Default: the first.")]


async def _chosen(request: Request, index: _IndexName = "") -> Library:
    return request.app.state.libraries.named(index)


Chosen = Annotated[Library, Depends(_chosen)]


def create_api(libraries: Libraries, *, read_only: bool) -> FastAPI:
    api = FastAPIOffline(  # FastAPI's own docs page loads its scripts from another host.
        title="mmretrieval",
        version=version("mmretrieval"),
        openapi_url="/api/openapi.json",
        docs_url="/api/docs",
        redoc_url=None,
        static_url="/api/docs-files",
        favicon_url="/favicon.ico",
        telemetry=NO_TELEMETRY,
        responses={"4XX": {"model": Refusal, "description": "A refusal"}},
        exception_handlers={UserError: _user_error, RequestValidationError: _invalid_request},
    )
    api.state.libraries = libraries

    @api.post("/api/search")
    async def search(library: Chosen, request: SearchRequest) -> SearchAnswer:
        """The best matches for a text, a picture, or both, best first."""
        # Given a plain function, FastAPI would go to a thread a second time, just to check the answer.
        return await run_in_threadpool(library.search, request)

    @api.get("/api/filters")
    def filters(library: Chosen) -> Choices:
        """The folders and tags that a search can be held to."""
        return library.choices()

    @api.post("/api/marks", status_code=204)
    def mark(library: Chosen, request: MarkRequest) -> None:
        """Marks a result as good or bad for a query, which refines that query from now on."""
        if read_only:
            raise HTTPException(403, "This library is public, so it takes no marks; serve it without --public.")
        library.mark(request)

    @api.post("/api/classify")
    def classify(library: Chosen, request: ClassifyRequest) -> ClassifyAnswer:
        """The likeliest labels for a picture, best first."""
        return library.classify(request)

    @api.post("/api/embed")
    def embed(library: Chosen, request: EmbedRequest) -> EmbedAnswer:
        """A unit vector for each text and each picture."""
        return library.embed(request)

    @api.post("/api/upload", include_in_schema=False)
    def upload(file: Annotated[bytes, Body(media_type="application/octet-stream")] = b"") -> Upload:
        """All that the page needs of a picture, so that the server need not keep it."""
        preview = f"data:image/jpeg;base64,{b64encode(as_jpeg(file, 'thumbnail')).decode()}"
        return Upload(vectors={each.fingerprint: each.encode(file) for each in libraries}, preview=preview)

    @api.get("/api/pictures/{picture_id}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
    def picture(
        library: Chosen, picture_id: int, size: Size = "large", if_none_match: Annotated[str, Header()] = ""
    ) -> Response:
        """An indexed picture as an upright JPEG."""
        try:
            rendition = Rendition.of(library.sample(picture_id), size)
            # The browser must ask each time: tomorrow this address may belong to another index.
            headers = {"ETag": rendition.etag, "Cache-Control": "private, no-cache"}
            if if_none_match == rendition.etag:
                return Response(status_code=304, headers=headers)
            return Response(rendition.jpeg(), media_type="image/jpeg", headers=headers)
        except (NoSuchPictureError, UnreadableError) as error:
            return refuse(404, str(error))

    @api.get("/api/health")
    def health(library: Chosen) -> Health:
        """How many pictures the index holds, and its model."""
        return library.health()

    return api


def refuse(status: int, sentence: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"detail": legible(sentence)}, status, headers)


async def _user_error(_: Request, error: UserError) -> Response:
    return refuse(400, str(error))


async def _invalid_request(_: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return refuse(422, f"The request is not valid JSON at character {first['loc'][-1]}; correct it there.")
    if first["loc"] == ("body",):
        return refuse(422, "The request holds no JSON object; send one, with Content-Type: application/json.")
    return refuse(422, refusal(error.errors()))
