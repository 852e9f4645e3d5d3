"""Saving a model's tokenizer in the form that `Tokenizer` loads."""

import json
import re
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from mmretrieval.encode.cpu.tokenizer import FULL_FILE, SETTINGS_FILE, VOCABULARY_FILE
from mmretrieval.encode.cpu.weights import UnsupportedError

_OPEN_CLIP_CLEANING = {
    "_clean_lower": ["repair", "spaces", "lower"],
    "_clean_whitespace": ["repair", "spaces"],
    "_clean_canonicalize": ["repair", "underscores", "punctuation", "lower", "spaces"],
}


def export_tokenizer(source: Any, context_length: int, folder: Path) -> None:
    """`source` is one of open_clip's or transformers' tokenizers."""
    cleaning = _OPEN_CLIP_CLEANING.get(source.clean_fn.__name__) if hasattr(source, "clean_fn") else ["lower"]
    source = getattr(source, "tokenizer", source)  # open_clip wraps transformers' tokenizers.
    if cleaning is None:
        raise UnsupportedError("its tokenizer is of an unknown kind")
    if hasattr(source, "bpe_ranks"):
        tokenizer = _from_open_clip(source)
    elif hasattr(source, "backend_tokenizer"):
        tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
    elif type(source).__name__ == "SiglipTokenizer":
        tokenizer, cleaning = _from_sentencepiece(source), [*cleaning, "lower", "punctuation", "spaces"]
    else:
        raise UnsupportedError("its tokenizer is of an unknown kind")
    tokenizer.enable_truncation(context_length)
    tokenizer.enable_padding(pad_id=source.pad_token_id or 0, length=context_length)

    text = tokenizer.to_str()
    (folder / FULL_FILE).write_text(text, encoding="utf-8")
    settings = {"cleaning": cleaning, "end_token": source.eos_token_id, **_split_vocabulary(json.loads(text), folder)}
    (folder / SETTINGS_FILE).write_text(json.dumps(settings))


def _from_open_clip(source: Any) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(source.encoder, list(source.bpe_ranks), end_of_word_suffix="</w>"))
    words = pre_tokenizers.Split(Regex(f"(?i){source.pat.pattern}"), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.add_special_tokens([source.decoder[number] for number in source.all_special_ids])
    marks = [("start", source.sot_token_id), ("end", source.eot_token_id)]
    tokenizer.post_processor = processors.TemplateProcessing(single="start $A end", special_tokens=marks)
    return tokenizer


def _from_sentencepiece(source: Any) -> Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(source.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    tokenizer = Tokenizer(models.Unigram(pieces, source.unk_token_id, proto.trainer_spec.byte_fallback))
    tokenizer.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A end", special_tokens=[("end", source.eos_token_id)]
    )
    return tokenizer


def _split_vocabulary(description: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Moves a byte-pair vocabulary into SQLite. The skeleton keeps the tokens that need not be substrings of a text."""
    model = description["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"]:
        return {"skeleton": None}
    merges = defaultdict(list)
    for rank, (left, right) in enumerate(model["merges"]):
        merges[left + right].append((rank, left, right))
    rows = sorted((token, number, json.dumps(merges[token])) for token, number in model["vocab"].items())
    with closing(sqlite3.connect(folder / VOCABULARY_FILE)) as db, db:
        db.execute("CREATE TABLE vocabulary (token TEXT PRIMARY KEY, id INTEGER, merges TEXT) WITHOUT ROWID")
        db.executemany("INSERT INTO vocabulary VALUES (?, ?, ?)", rows)
    kept = {token: number for token, number, _ in rows if token == model["unk_token"] or re.fullmatch("<0x..>", token)}
    kept |= {added["content"]: added["id"] for added in description["added_tokens"]}
    skeleton = {**description, "model": {**model, "vocab": kept, "merges": []}}
    return {"skeleton": skeleton, "longest_token": max(map(len, model["vocab"]))}
