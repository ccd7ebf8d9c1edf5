"""Reading compressed files within the limits on their decompressed size."""

import gzip
import io
import math
from pathlib import Path

from jumpflow import limits

CHUNK_SIZE = 1 << 23
MAX_BUFFERED_SIZE = 1 << 28
MIN_SIZE_FOR_RATIO = 5_000_000  # A smaller file is harmless at any compression ratio.


def read_file_bytes(path: Path) -> bytes:
    """Return the contents of a file, decompressed if its suffix is `.gz`."""
    data = path.read_bytes()
    if path.suffix.lower() != ".gz":
        return data
    chunks, size = [], 0
    with gzip.open(io.BytesIO(data)) as file:
        while chunk := file.read(CHUNK_SIZE):
            check_decompressed_size(path, size := size + len(chunk), len(data))
            if size <= MAX_BUFFERED_SIZE:  # Beyond that, nothing is kept until the whole size has been checked.
                chunks.append(chunk)
    return b"".join(chunks) if size <= MAX_BUFFERED_SIZE else gzip.decompress(data)


def check_decompressed_size(path: Path, size: int, compressed_size: int) -> None:
    """Raise `LimitError` if `size` is too large, in bytes or relative to `compressed_size`."""
    limits.check_limit("decompressed bytes", size, "Save the table as Parquet, or split it.", str(path))
    if size > MIN_SIZE_FOR_RATIO:
        remedy = "Remove its empty or repeated rows, or save it as plain CSV."
        limits.check_limit("decompressed bytes per stored byte", math.ceil(size / compressed_size), remedy, str(path))
