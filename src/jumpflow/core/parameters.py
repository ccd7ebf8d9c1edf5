"""Declared roles and transforms of a model's parameters."""

import abc
import dataclasses
import enum
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


class Role(enum.Enum):
    """How a fitter treats a parameter. `BASE` parameters are trainable, and are fitted alone in a first stage.

    A module declares it with `eqx.field(metadata={"role": Role.CONSTANT})`, for all the arrays under that field.
    """

    TRAINABLE = enum.auto()
    BASE = enum.auto()
    CONSTANT = enum.auto()


class LeafInfo(NamedTuple):
    """One array's role, and whether it is a matrix that multiplies vectors."""

    role: Role
    is_matrix: bool


def describe_leaves(model: Any, batch_rank: int = 0) -> list[LeafInfo]:
    """Return the `LeafInfo` of each leaf of `model`, whose arrays have `batch_rank` leading batch axes.

    An array without a declared role is trainable, and counts as a matrix if it has two axes.
    """

    def describe_node(node: Any, role: Role) -> list[LeafInfo]:
        if jax.tree_util.all_leaves([node]):
            return [LeafInfo(role, role is Role.TRAINABLE and jnp.ndim(node) - batch_rank == 2)]
        fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
        roles = {field.name: field.metadata.get("role", role) for field in fields}
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        return [
            info
            for (key,), child in children
            for info in describe_node(child, roles.get(getattr(key, "name", ""), role))
        ]

    return describe_node(model, Role.TRAINABLE)


class AbstractTransformed(eqx.Module):
    """A constrained parameter, stored unconstrained. The engine replaces it with its `value` before it runs a model."""

    @property
    @abc.abstractmethod
    def value(self) -> Array:
        """The parameter on its own scale."""


class Positive(AbstractTransformed):
    """A positive parameter, stored as its logarithm."""

    log_value: Array

    @property
    def value(self) -> Array:
        return jnp.exp(self.log_value)


class UnitInterval(AbstractTransformed):
    """A parameter between 0 and 1, stored as its logit."""

    logit: Array

    @property
    def value(self) -> Array:
        return (1 + jnp.tanh(self.logit / 2)) / 2


def apply_transforms[Tree](model: Tree) -> Tree:
    """Return `model` with each transformed parameter replaced by its value."""

    def is_transformed(node: Any) -> bool:
        return isinstance(node, AbstractTransformed)

    return jax.tree.map(lambda node: node.value if is_transformed(node) else node, model, is_leaf=is_transformed)


def stack_members[Tree](members: list[Tree]) -> Tree:
    """Return an ensemble: the members' arrays stacked along a leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def unstack_members[Tree](ensemble: Tree) -> list[Tree]:
    """The inverse of `stack_members`. The members' arrays are NumPy copies."""
    leaves, structure = jax.tree.flatten(ensemble)
    return [jax.tree.unflatten(structure, map(np.array, member)) for member in zip(*leaves, strict=True)]


def cast_floats[Tree](tree: Tree) -> Tree:
    """Return `tree` with its floating-point leaves in the precision that JAX is currently set to."""
    dtype = jnp.result_type(float)
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, dtype) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf, tree
    )
