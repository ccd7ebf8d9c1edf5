"""The product of one matrix and a batch of vectors, in the forms that XLA runs fastest on a CPU.

Each form has a custom JVP rule, written so that its transpose, which reverse-mode differentiation runs, is fast too.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

type Matrix = Float[Array, "inputs outputs"]
type BatchedVector = Float[Array, "size batch"]
type Product = Callable[[BatchedVector], BatchedVector]

# A library call costs over a microsecond at any size, so small products run faster unrolled. They compile more slowly,
# and gain only where a step reuses the matrix, as Runge-Kutta stages do. docs/speed.md has the measurements.
MAX_UNROLLED_TERMS, MIN_UNROLLED_USES = 128_000, 4
VECTOR_WIDTH = 8  # The float32 values in one AVX2 register.
PARTIAL_SUM_LENGTH = 8


class ProductForms(NamedTuple):
    """Functions that compute `matrix.T @ vectors`. The operands of a form that is not called are not compiled."""

    library: Product
    unrolled: Product | None

    def select_form(self, use_count: int) -> Product:
        """Return the faster form for a loop whose body multiplies by the matrix `use_count` times."""
        return self.unrolled if self.unrolled and use_count >= MIN_UNROLLED_USES else self.library


def build_products(matrices: list[Matrix], batch_size: int) -> dict[int, ProductForms]:
    """Return the forms by `id(matrix)`, for `batch_size` vectors. Call this outside the loop."""
    term_count = batch_size * sum(matrix.size for matrix in matrices)
    can_unroll = batch_size >= VECTOR_WIDTH and term_count <= MAX_UNROLLED_TERMS
    return {
        id(matrix): ProductForms(
            partial(_multiply_with_library, matrix, matrix.T),
            partial(_multiply_unrolled, matrix, jnp.repeat(matrix[..., None], batch_size, -1)) if can_unroll else None,
        )
        for matrix in matrices
    }


@jax.custom_jvp
def _multiply_with_library(matrix: Matrix, transposed: Array, vectors: BatchedVector) -> BatchedVector:
    """The library is several times faster when its left operand is row-major, so both layouts are stored."""
    return transposed @ vectors


@_multiply_with_library.defjvp
def _differentiate_library_product(primals: Any, tangents: Any) -> tuple[BatchedVector, BatchedVector]:
    matrix, _, vectors = primals
    _, transposed_tangent, vector_tangents = tangents
    product, matrix_term = _multiply_with_library(*primals), transposed_tangent @ vectors
    return product, matrix_term + lax.dot_general(matrix, vector_tangents, (((0,), (0,)), ((), ())))


@jax.custom_jvp
@jax.jit
def _multiply_unrolled(matrix: Matrix, replicas: Array, vectors: BatchedVector) -> BatchedVector:
    """`replicas` repeats `matrix` along the batch. The gradient accumulates there, and is reduced after the loop."""
    vectors, shape = lax.optimization_barrier(vectors), (matrix.shape[1], vectors.shape[1])
    terms = [
        _broadcast_row(0, matrix, row, shape) * _broadcast_row(1, vectors, row, shape) for row in range(len(matrix))
    ]
    return lax.optimization_barrier(reduce(lax.add, (reduce(lax.add, terms[part]) for part in _split_sum(len(terms)))))


@_multiply_unrolled.defjvp
def _differentiate_unrolled_product(primals: Any, tangents: Any) -> tuple[BatchedVector, BatchedVector]:
    matrix, _, vectors = primals
    _, replica_tangents, vector_tangents = tangents
    product = _multiply_unrolled(*primals)
    matrix_term = (replica_tangents * lax.optimization_barrier(vectors)[:, None]).sum(0)
    return product, matrix_term + _multiply_rowwise(matrix.T, vector_tangents)


@jax.jit
def _multiply_rowwise(transposed: Array, vectors: BatchedVector) -> BatchedVector:
    vectors, rows = lax.optimization_barrier(vectors), []
    for part in _split_sum(len(transposed)):
        copy = 1.0 * vectors  # A separate variable, on which the gradient accumulates this partial sum.
        row_indices = range(len(transposed))[part]
        rows += [(_broadcast_row(0, transposed, row, vectors.shape) * copy).sum(0) for row in row_indices]
    return lax.optimization_barrier(jnp.stack(rows))


def _split_sum(term_count: int) -> list[slice]:
    """Return the slices of independent partial sums, which the processor can pipeline."""
    return [slice(start, start + PARTIAL_SUM_LENGTH) for start in range(0, term_count, PARTIAL_SUM_LENGTH)]


def _broadcast_row(axis: int, matrix: Array, row: int, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(lax.index_in_dim(matrix, row, keepdims=False), shape, (axis,))
