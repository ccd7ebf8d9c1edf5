"""Reading delimited text, with detection of the encoding, the separator and the header row."""

import csv
import re
from collections.abc import Collection
from pathlib import Path

import charset_normalizer
import polars as pl

from jumpflow import limits
from jumpflow.errors import TableError
from jumpflow.tables.compression import read_file_bytes
from jumpflow.tables.formula_escaping import unescape_formulas
from jumpflow.tables.header import MAX_HEADER_ROW, RawTable, find_header_index

_SEPARATORS = (",", ";", "\t", "|", " ")
_MARKDOWN_PATTERN = re.compile(r"(?m)^```.*|\A[|: ]*-[-|: ]*$")  # A code fence, or the rule below a table's header.


def read_text(path: Path) -> str:
    """Return the content of a text file, which may be gzipped, with Unix line endings."""
    data = read_file_bytes(path)
    matches = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    # Almost any bytes are valid Windows-1252, so it has the lowest priority.
    decoded = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if decoded is None:
        raise TableError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV (UTF-8).")
    text = str(decoded).removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_delimited(path: Path, expected_headers: Collection[str]) -> RawTable:
    """Read every cell as text. The header row and separator are the pair that best matches `expected_headers`."""
    text = read_text(path)
    if not text or text.isspace():
        raise TableError(f"{path} is empty. It needs at least a header.")
    lines = text[:1_000_000].split("\n", MAX_HEADER_ROW)[:MAX_HEADER_ROW]
    # Spaces separate cells only in a line that has no other separator, so a title cannot outscore the header.
    candidates = [
        (row_number, separator, _split_line(line.lstrip("#"), separator))
        for row_number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
        if separator != " " or not any(other in line.strip() for other in _SEPARATORS[:-1])
    ]
    header_row, separator, header = candidates[find_header_index([cells for *_, cells in candidates], expected_headers)]
    body = "".join(text.split("\n", header_row)[header_row:])
    if "evid" in expected_headers and "#" in body:  # A quotation mark in an event table's comment opens no cell.
        body = re.sub(r"(?m)^[ \t]*#.*", "#", body)
    if "```" in body or separator == "|":
        body = _MARKDOWN_PATTERN.sub("", body)
    if separator == " ":
        body = pl.Series(body.split("\n")).str.strip_chars().str.replace_all(r"[ \t]+", " ").str.join("\n").item()
    else:
        limits.check_limit("columns", lines[header_row - 1].count(separator), "Keep fewer columns.", str(path))
    # An additional unnamed column receives any excess cells, so that they are reported instead of truncated.
    header = [*header, ""]
    placeholder_header = separator.join(map(str, range(len(header)))) + "\n"
    try:
        frame = pl.read_csv(
            (placeholder_header + body).encode(), separator=separator, infer_schema=False, truncate_ragged_lines=True
        )
    except pl.exceptions.PolarsError as error:
        unbalanced_row = next((number for number, line in enumerate(text.split("\n"), 1) if line.count('"') % 2), None)
        location = f"{path}, row {unbalanced_row}" if unbalanced_row else str(path)
        raise TableError(
            f"{location}: a quotation mark is unbalanced. Quote whole cells, and double the marks within them."
        ) from error
    if "'" in text:
        header = unescape_formulas(pl.Series(header)).to_list()
        frame = pl.DataFrame([*map(unescape_formulas, frame)])
    return RawTable(header, frame, header_row, separator)


def _split_line(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
