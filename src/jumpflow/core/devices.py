"""Sharding ensemble members and series over CPU cores or accelerators."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jumpflow.errors import JumpflowError

MEMBER_SPEC = PartitionSpec("member")
DATA_SPEC = PartitionSpec("data")
MEMBER_DATA_SPEC = PartitionSpec("member", "data")
REPLICATED_SPEC = PartitionSpec()


def configure_cpu_devices() -> None:
    """Make each core a JAX device, unless JAX is already initialised or the user has chosen a device count.

    The event loop is too fine-grained for XLA's own threads, but separate devices run it in parallel.
    """
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", core_count or 1)
    # Population and state-space fits need the CPU beside any accelerator. The first platform stays the default.
    if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def initialize_devices() -> None:
    """Configure the devices, and raise `JumpflowError` if `JAX_PLATFORMS` requires a platform that is unavailable."""
    configure_cpu_devices()
    if not (platforms := os.environ.get("JAX_PLATFORMS")) or jax.config.values["jax_platforms"] in ("cpu", "", None):
        return
    try:
        # JAX omits `cuda` without an error if it finds no GPU.
        if jax.default_backend() != "cpu" or "cpu" in platforms.split(","):
            return
        cause = "JAX found no such device."
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].partition(" (set JAX_PLATFORMS")[0]
    raise JumpflowError(
        f"JAX_PLATFORMS={platforms} cannot be used: {cause.rstrip('.')}. Unset the variable to use the CPU, or for an "
        "NVIDIA GPU install jumpflow[cuda]."
    )


def use_precision(dtype: str) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which JAX computes in `dtype`, `float32` or `float64`, whatever its global setting."""
    return jax.enable_x64(dtype == "float64")


@contextlib.contextmanager
def use_cpu_float64() -> Iterator[None]:
    """Compute in float64 on the CPU, which runs small sequential problems faster than any accelerator."""
    with use_precision("float64"), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def map_in_threads[Result](function: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    """Map `function` under `use_cpu_float64`. Compiled kernels release the interpreter's lock, so run in parallel."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(use_cpu_float64()(function), *arguments))


def build_mesh(member_count: int, batch_size: int, all_processes: bool = False) -> Mesh:
    """Shard the members first, since they share nothing, then the series while each device keeps at least 8.

    With `all_processes`, each process of the job holds `batch_size` series for every member.
    """
    device_count = jax.local_device_count()
    member_shards = max(count for count in range(1, device_count + 1) if member_count % count == 0)
    max_data_shards = max(min(device_count // member_shards, batch_size // 8), 1)
    shape = member_shards, math.gcd(batch_size, 1 << max_data_shards.bit_length() - 1)
    processes = range(jax.process_count()) if all_processes else [jax.process_index()]
    grids = [np.reshape(jax.local_devices(process)[: math.prod(shape)], shape) for process in processes]
    return Mesh(np.hstack(grids), ("member", "data"))


def compile_sharded(
    function: Callable[..., Any], mesh: Mesh, in_specs: tuple[Any, ...], out_specs: Any, donate: tuple[int, ...] = ()
) -> Any:
    """Compile `function` to run on each device's shard, with full-precision matrix products on any device."""

    def run_in_full_precision(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    sharded = jax.shard_map(run_in_full_precision, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    options = get_cpu_compiler_options() if mesh.devices.flat[0].platform == "cpu" else None
    shardings = tuple(NamedSharding(mesh, spec) for spec in in_specs)
    return jax.jit(sharded, in_shardings=shardings, donate_argnums=donate, compiler_options=options)


def map_members(function: Callable[..., Any], batch_size: int) -> Callable[..., Any]:
    """Map `function` over the members. A CPU runs large batches faster one member at a time."""
    if jax.default_backend() != "cpu" or batch_size < 32:
        return jax.vmap(function)
    return lambda *arguments: jax.lax.map(lambda member_arguments: function(*member_arguments), arguments)


def sum_across_devices[Tree](tree: Tree) -> Tree:
    """Sum over the devices that share a batch. The tree is sent as one vector, since each array is a barrier."""
    if jax.lax.axis_size("data") == 1:
        return tree
    vector, unflatten = ravel_pytree(tree)
    return unflatten(jax.lax.psum(vector, "data"))


def value_and_grad(loss: Callable[[Any, Any], Any], series: int) -> Callable[[Any, Any], Any]:
    """Compile a loss and its gradient, with the batch sharded over every core or GPU.

    Args:
        loss: `loss(model, batch)`, a mean over the leading axis of the arrays in `batch`.
        series: The length of that axis.

    Returns:
        A function of `(model, batch)` that returns the loss and its gradient with respect to `model`.
    """

    def average_over_devices(model: Any, batch: Any) -> Any:
        totals = sum_across_devices(jax.value_and_grad(loss)(model, batch))
        return jax.tree.map(lambda total: total / jax.lax.axis_size("data"), totals)

    initialize_devices()
    return compile_sharded(average_over_devices, build_mesh(1, series), (REPLICATED_SPEC, DATA_SPEC), REPLICATED_SPEC)


@cache
def get_cpu_compiler_options() -> dict[str, Any]:
    """Return XLA options that suit many small operations, or none if this XLA rejects them: they are not stable API."""
    options = {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_cpu_use_new_xtile_lowering": False,
        "xla_cpu_prefer_vector_width": 512,
    }
    if "xla_backend_optimization_level" not in os.environ.get("XLA_FLAGS", ""):
        options["xla_backend_optimization_level"] = 1  # Higher levels only take longer to compile these kernels.
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options
