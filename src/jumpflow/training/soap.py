"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each weight matrix's gradient covariances."""

__lazy_modules__ = ["optax"]

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

MAX_PRECONDITIONED_SIZE = 320  # A longer axis is not rotated, since its eigendecomposition would be too slow.
REFRESH_INTERVAL = 20


class _SoapBlockState(NamedTuple):
    momentum: Array
    second: Array  # The second moment, in the eigenbases.
    covariances: list[Array | None]
    bases: list[Array | None]


def scale_by_soap(b1: float = 0.9, b2: float = 0.99) -> optax.GradientTransformationExtraArgs:
    """Return SOAP for a list of vectors and matrices. Its `update` takes `count`, the 1-based step number.

    `count` is an argument so that it is unbatched under `vmap`, which keeps the refresh of the bases conditional.
    """

    def init(blocks: Any) -> list[_SoapBlockState]:
        return [_initialize_block(block) for block in blocks]

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, list[_SoapBlockState]]:
        count, directions, blocks = extra["count"], [], []
        for gradient, block in zip(gradients, state, strict=True):
            momentum = b1 * block.momentum + (1 - b1) * gradient
            second_moment = b2 * block.second + (1 - b2) * _change_basis(gradient, block.bases) ** 2
            scale = jnp.sqrt(second_moment / (1 - b2**count))
            rotated_momentum = _change_basis(momentum, block.bases) / (1 - b1**count)
            # The relative epsilon keeps rounding errors in directions with zero gradient from becoming full steps.
            direction = rotated_momentum / (scale + 1e-12 + 1e-5 * scale.max(initial=0))
            directions.append(_change_basis(jnp.clip(direction, -3, 3), block.bases, inverse=True))
            covariances = [
                None if covariance is None else b2 * covariance + (1 - b2) * _compute_gram_matrix(gradient, axis)
                for axis, covariance in enumerate(block.covariances)
            ]
            blocks.append(_SoapBlockState(momentum, second_moment, covariances, block.bases))
        should_refresh = (count % REFRESH_INTERVAL == 0) | (count == 4)
        return directions, jax.lax.cond(should_refresh, lambda: list(map(_refresh_bases, blocks)), lambda: blocks)

    return optax.GradientTransformationExtraArgs(init, update)


def _initialize_block(block: Array) -> _SoapBlockState:
    bases: list[Any] = [
        np.eye(size, dtype=block.dtype) if 1 < size <= MAX_PRECONDITIONED_SIZE else None for size in block.shape
    ]
    zeros: Any = np.zeros(block.shape, block.dtype)
    return _SoapBlockState(zeros, zeros, jax.tree.map(np.zeros_like, bases), bases)


def _compute_gram_matrix(gradient: Array, axis: int) -> Array:
    rows = jnp.moveaxis(gradient, axis, 0).reshape(gradient.shape[axis], -1)
    return rows @ rows.T


def _change_basis(value: Array, bases: list[Any], inverse: bool = False) -> Array:
    for axis, basis in enumerate(bases):
        if basis is not None:
            basis = basis.T if inverse else basis
            value = value @ basis if axis == value.ndim - 1 else basis.T @ value
    return value


def _compute_eigenbasis(covariance: Array) -> Array:
    # A small diagonal of distinct values makes the eigenvectors of the null space unique.
    jitter = jnp.diag(jnp.linspace(1e-6, 2e-6, len(covariance)))
    return jnp.linalg.eigh(covariance / (jnp.trace(covariance) + 1e-30) + jitter)[1]


def _refresh_bases(block: _SoapBlockState) -> _SoapBlockState:
    """Recompute the eigenbases, and transform the second moments to them as independent variances."""
    bases = jax.tree.map(_compute_eigenbasis, block.covariances)
    overlaps = jax.tree.map(lambda old, new: (old.T @ new) ** 2, block.bases, bases)
    return block._replace(second=_change_basis(block.second, overlaps), bases=bases)
