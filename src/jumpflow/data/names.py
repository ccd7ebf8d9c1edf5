"""Matching the names of variables, interventions, covariates and categories."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import polars as pl

from jumpflow.errors import JumpflowError, cite_parameter
from jumpflow.formatting import format_name_list

_ZERO_WIDTH = re.compile("[\x00\u00ad\u200b\u2060\ufeff]")


@lru_cache(maxsize=2**14)
def normalize_name(name: str) -> str:
    """Return `name` without differences of letter case, Unicode form and the width of spaces."""
    return " ".join(unicodedata.normalize("NFKC", _ZERO_WIDTH.sub("", name)).casefold().split())


def build_name_key(name: str) -> str:
    """Return a key that is equal for all spellings of one name, with or without spaces or a final full stop."""
    return normalize_name(name).replace(" ", "").removesuffix(".")


def build_id_keys(ids: pl.Series) -> pl.Series:
    """Return keys that are equal for ids that differ in letter case, spacing, Unicode form, leading zeros or `.0`."""
    return ids.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s|^0+|[.,]0+$", "")


def match_name(name: str, known_names: list[str] | None) -> str | None:
    """Return the spelling of `name` in `known_names`, or `None` if it is absent. Without a list, return `name`."""
    if known_names is None or name in known_names:
        return name
    for normalize in (normalize_name, build_name_key):
        key = normalize(name)
        if match := next((other for other in known_names if normalize(other) == key), None):
            return match
    return None


def find_name_index(name: str, known_names: list[str], kind: str, parameter: str) -> int:
    """Return the index of `name` in `known_names`, or raise an error that cites `parameter`."""
    if (match := match_name(name.strip(), known_names)) is None:
        available = format_name_list(known_names) or "none"
        raise JumpflowError(f"{cite_parameter(parameter)}: there is no {kind} {name.strip()!r}, only {available}.")
    return known_names.index(match)


def find_spelling_variants(names: Iterable[str]) -> list[str]:
    """Return the first two of the distinct `names` that spell one name, or an empty list."""
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(build_name_key(name), name)) != name:
            return [first, name]
    return []


def unify_spellings(names: pl.Series, distinct: pl.Series | None = None) -> pl.Series:
    """Return `names` with each in its most frequent spelling or, among equally frequent ones, its first.

    Args:
        distinct: The distinct `names`, if they are already known.
    """
    if not find_spelling_variants((names.unique() if distinct is None else distinct).drop_nulls()):
        return names
    present = names.drop_nulls()
    counts = Counter(dict(zip(present.unique(maintain_order=True), present.unique_counts(), strict=True)))
    spellings: dict[str, str] = {}
    return names.replace({name: spellings.setdefault(build_name_key(name), name) for name, _ in counts.most_common()})
