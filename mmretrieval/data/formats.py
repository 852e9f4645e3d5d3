"""Which file names mean what."""

RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw")
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".heic", ".heif", ".hif", ".avif", *RAW_SUFFIXES),
)
UNSUPPORTED_SUFFIXES = (".jxl",)
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst")

_LITTER = {"@eadir", "__macosx", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
_LITTER |= {"@recycle", "#snapshot", "@recently-snapshot", "thumbs.db", "desktop.ini"}


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def without_raw_twins(pictures: list[str]) -> list[str]:
    """A camera set to RAW+JPEG saves each shot twice, and the JPEG stands for both."""
    raw = {name for name in pictures if name.lower().endswith(RAW_SUFFIXES)}
    developed = {name.rpartition(".")[0] for name in pictures if name not in raw} if raw else set()
    return [name for name in pictures if name not in raw or name.rpartition(".")[0] not in developed]


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def is_table(name: str) -> bool:
    return name.lower().endswith(TABLE_SUFFIXES)


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or is_system_litter(name)


def is_system_litter(name: str) -> bool:
    return name.lower() in _LITTER
