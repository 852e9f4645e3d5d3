"""CLIP-style image-text retrieval: train, index, search and classify.

Names are imported on first use, so that a search never pays for the training stack.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

# These libraries report usage unless told otherwise before they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")

if TYPE_CHECKING:
    from mmretrieval.data.pack import pack as pack
    from mmretrieval.data.sample import Skips as Skips
    from mmretrieval.encode.cluster import embed_on_ray as embed_on_ray
    from mmretrieval.encode.export import embed as embed
    from mmretrieval.encode.model import Model as Model
    from mmretrieval.encode.model import load_model as load_model
    from mmretrieval.errors import UserError as UserError
    from mmretrieval.evaluate.identity import evaluate_identity as evaluate_identity
    from mmretrieval.evaluate.identity import evaluate_verification as evaluate_verification
    from mmretrieval.evaluate.identity import verify as verify
    from mmretrieval.evaluate.tasks import evaluate_retrieval as evaluate_retrieval
    from mmretrieval.evaluate.tasks import evaluate_zeroshot as evaluate_zeroshot
    from mmretrieval.index.relocate import relocate_index as relocate_index
    from mmretrieval.index.rewrite import change_model as change_model
    from mmretrieval.index.rewrite import compact_index as compact_index
    from mmretrieval.index.update import update_index as update_index
    from mmretrieval.search.classify import Classifier as Classifier
    from mmretrieval.search.classify import classify as classify
    from mmretrieval.search.hits import Hit as Hit
    from mmretrieval.search.hits import Results as Results
    from mmretrieval.search.query import Index as Index
    from mmretrieval.train.recipe import load_recipe as load_recipe
    from mmretrieval.train.run import train_model as train_model
    from mmretrieval.train.validation import ZeroShot as ZeroShot
    from mmretrieval.web.demo import demo as demo
    from mmretrieval.web.server import serve as serve

_HOMES = {
    "Classifier": "search.classify",
    "Hit": "search.hits",
    "Index": "search.query",
    "Model": "encode.model",
    "Results": "search.hits",
    "Skips": "data.sample",
    "UserError": "errors",
    "ZeroShot": "train.validation",
    "change_model": "index.rewrite",
    "classify": "search.classify",
    "compact_index": "index.rewrite",
    "demo": "web.demo",
    "embed": "encode.export",
    "embed_on_ray": "encode.cluster",
    "evaluate_identity": "evaluate.identity",
    "evaluate_retrieval": "evaluate.tasks",
    "evaluate_verification": "evaluate.identity",
    "evaluate_zeroshot": "evaluate.tasks",
    "load_model": "encode.model",
    "load_recipe": "train.recipe",
    "pack": "data.pack",
    "relocate_index": "index.relocate",
    "serve": "web.server",
    "train_model": "train.run",
    "update_index": "index.update",
    "verify": "evaluate.identity",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
