"""A picture as the page holds it."""

from typing import Any

from pydantic import Field

from mmretrieval.errors import UserError
from mmretrieval.web.library import Library
from mmretrieval.web.messages import Strict, Text, Vector


class Picture(Strict):
    """Either the picture with the id `like` in the index named `index`, or the `vectors` of an upload, or nothing."""

    like: int | None = None
    index: Text = ""
    vectors: dict[str, Vector] = Field(default={})

    @property
    def has_picture(self) -> bool:
        return self.like is not None or bool(self.vectors)

    def fields_for(self, library: Library) -> dict[str, Any]:
        """The picture's fields in a request to this library. A vector means nothing to another model."""
        if self.vectors and library.fingerprint not in self.vectors:
            raise UserError("The index has changed its model since; give the picture again.")
        return {"like": self.like, "vector": self.vectors.get(library.fingerprint)}
