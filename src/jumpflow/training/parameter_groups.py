"""A model's parameters packed into a few arrays, which is how the optimiser receives them."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from jumpflow.core.engine import AbstractModel
from jumpflow.core.parameters import Role, describe_leaves

CONSTANT_GROUP = 0
BASE_GROUP = 1
VECTOR_GROUP = 2
_GROUP_OF_ROLE = {Role.CONSTANT: CONSTANT_GROUP, Role.BASE: BASE_GROUP, Role.TRAINABLE: VECTOR_GROUP}


@dataclass(frozen=True)
class ParameterGroups:
    """One flat group for each role, then a group for each trainable matrix.

    Attributes:
        locations: Each leaf's group, offset and shape.
    """

    structure: Any
    locations: tuple[tuple[int, int, tuple[int, ...]], ...]

    @classmethod
    def from_ensemble(cls, ensemble: AbstractModel) -> Self:
        leaves, structure = jax.tree.flatten(ensemble)
        sizes = [0, 0, 0]
        locations = []
        for leaf, info in zip(leaves, describe_leaves(ensemble, batch_rank=1), strict=True):
            group, shape = _GROUP_OF_ROLE[info.role], leaf.shape[1:]
            if info.is_matrix and min(shape) > 1:
                group = len(sizes)
                sizes.append(0)
            locations.append((group, sizes[group], shape))
            sizes[group] += math.prod(shape)
        return cls(structure, tuple(locations))

    def pack_weights(self, ensemble: AbstractModel) -> list[np.ndarray]:
        """Return the groups, with a leading axis of members."""
        leaves, matrices = [np.asarray(leaf) for leaf in jax.tree.leaves(ensemble)], []
        flat_groups = [[np.zeros((len(leaves[0]), 0), leaves[0].dtype)] for _ in _GROUP_OF_ROLE]
        for leaf, (group, _, shape) in zip(leaves, self.locations, strict=True):
            if group > VECTOR_GROUP:
                matrices.append(leaf)
            else:
                flat_groups[group].append(leaf.reshape(len(leaf), math.prod(shape)))
        return [np.concatenate(parts, 1) for parts in flat_groups] + matrices

    def unpack_weights(self, groups: list[Any]) -> AbstractModel:
        """Return the model, with a leading axis of members if `groups` have one."""
        batch_shape = groups[CONSTANT_GROUP].shape[:-1]
        leaves = [
            groups[group]
            if group > VECTOR_GROUP
            else groups[group][..., offset : offset + math.prod(shape)].reshape(batch_shape + shape)
            for group, offset, shape in self.locations
        ]
        return jax.tree.unflatten(self.structure, leaves)
