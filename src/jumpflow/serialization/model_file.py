"""The model file: safetensors for the arrays, with everything else as JSON in its header. Loading runs no code."""

import hashlib
import json
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
import pydantic
import safetensors
import safetensors.numpy

from jumpflow.atomic_write import PathLike, write_atomically
from jumpflow.errors import ModelFileError
from jumpflow.output_checks import check_output_file, get_saved_kind

FORMAT_VERSION = 3

type Arrays = dict[str, np.ndarray]


class ModelFile(NamedTuple):
    """A file's parts, in the format `version` that wrote them."""

    version: int
    contents: dict[str, Any]
    arrays: Arrays


def flatten_arrays(tree: Any) -> Arrays:
    """Return the leaves of `tree` under their key paths."""
    return {jax.tree_util.keystr(key): np.asarray(leaf, order="C") for key, leaf in jax.tree.leaves_with_path(tree)}


def write_model_file(path: PathLike, contents: dict[str, Any], tree: Any) -> None:
    """Write `contents` as JSON, and the leaves of `tree` under their key paths."""
    check_output_file(path, get_saved_kind(contents))
    arrays = flatten_arrays(tree)
    text = json.dumps(contents, default=lambda value: value.tolist())  # For NumPy values in settings.
    header = {"jumpflow": str(FORMAT_VERSION), "contents": text, "sha256": _compute_checksum(text, arrays)}
    data = safetensors.numpy.save(arrays, header)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def read_model_file(path: PathLike) -> ModelFile:
    """Read and verify a file, or raise `ModelFileError`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if not header.get("jumpflow", "").isdecimal():
                raise ModelFileError(f"{path} is not a jumpflow model. Give a file that `jumpflow fit` wrote.")
            if (version := int(header["jumpflow"])) > FORMAT_VERSION:
                raise ModelFileError(
                    f"{path} has format {version}, and this jumpflow reads up to {FORMAT_VERSION}. Upgrade jumpflow."
                )
            arrays = file.get_tensors()
    except OSError as error:
        raise ModelFileError(f"{path} cannot be opened. Check the path.") from error
    except safetensors.SafetensorError as error:
        raise ModelFileError(
            f"{path} is not a jumpflow model, or is truncated. Copy it again, or fit again."
        ) from error
    if header.get("sha256") != _compute_checksum(header.get("contents", ""), arrays):
        raise ModelFileError(f"{path} is damaged: its checksum does not match. Copy it again, or fit again.")
    return ModelFile(version, json.loads(header["contents"]), arrays)


def restore_arrays[Tree](template: Tree, arrays: Arrays) -> Tree:
    """Return `template` with the saved arrays as its leaves."""

    def get_saved_array(key: Any, expected: Any) -> np.ndarray:
        saved = arrays[jax.tree_util.keystr(key)]
        if saved.shape != expected.shape:
            raise ValueError(f"{jax.tree_util.keystr(key)} has shape {saved.shape}, expected {expected.shape}")
        return saved

    return jax.tree.map_with_path(get_saved_array, template)


def rebuild_dataclass[Value](value_type: type[Value], saved: Any) -> Value:
    """Validate the output of `dataclasses.asdict`, and return it as a `value_type`."""
    return _get_type_adapter(value_type).validate_python(saved)  # type: ignore[arg-type]


_get_type_adapter = cache(pydantic.TypeAdapter)


def _compute_checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
