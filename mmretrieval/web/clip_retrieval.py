"""clip-retrieval's endpoints, so that its `ClipClient` and the scripts built on it can search an index."""

from typing import Literal

from fastapi import APIRouter
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

from mmretrieval.errors import UserError
from mmretrieval.web.library import Libraries
from mmretrieval.web.messages import MAX_RESULTS, Result, SearchRequest, Text, Vector, as_results


class KnnRequest(BaseModel):
    """Other fields are ignored, as by a clip-retrieval server that has no safety, aesthetic or mCLIP model."""

    model_config = ConfigDict(allow_inf_nan=False)

    text: Text | None = None
    image: Base64Bytes | None = None
    image_url: str | None = Field(default=None, description="Refused: the server never fetches a URL.")
    embedding_input: Vector | None = None
    indice_name: Text | None = None
    modality: Literal["image"] = "image"
    num_images: int = Field(default=40, ge=1, le=MAX_RESULTS)
    num_result_ids: int | None = Field(default=None, ge=1, le=MAX_RESULTS)


class MetadataRequest(BaseModel):
    ids: list[int] = Field(max_length=MAX_RESULTS)
    indice_name: Text | None = None


class Metadata(BaseModel):
    image_path: str
    caption: str


class Neighbour(Metadata):
    id: int
    similarity: float | None


class Described(BaseModel):
    id: int
    metadata: Metadata


def clip_retrieval_routes(libraries: Libraries) -> APIRouter:
    routes = APIRouter(tags=["clip-retrieval"], strict_content_type=False)  # Its client sends no Content-Type.

    @routes.post("/knn-service")
    def knn_service(request: KnnRequest) -> list[Neighbour]:
        """The nearest pictures to a text, a picture or a vector."""
        if request.image_url:
            raise UserError("This server never fetches a URL; download the picture, and send the file.")
        library = libraries.named(request.indice_name)
        # As a vector, an indexed picture finds itself first, which is what this endpoint's users expect.
        vector = request.embedding_input if request.image is None else library.encode(request.image)
        top = request.num_result_ids or request.num_images
        hits = library.search(SearchRequest(text=request.text or "", vector=vector, top=top)).hits
        return [Neighbour(id=hit.id, similarity=hit.score, **_metadata(hit)) for hit in hits]

    @routes.get("/indices-list")
    def indices_list() -> list[str]:
        """The names that `indice_name` takes."""
        return [library.name for library in libraries]

    @routes.post("/metadata")
    def metadata(request: MetadataRequest) -> list[Described]:
        """The path and the caption of each picture."""
        hits = as_results(map(libraries.named(request.indice_name).hit, request.ids))
        return [Described(id=hit.id, metadata=Metadata(**_metadata(hit))) for hit in hits]

    return routes


def _metadata(hit: Result) -> dict[str, str]:
    return {"image_path": hit.path, "caption": hit.captions[0] if hit.captions else ""}
