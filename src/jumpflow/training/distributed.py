"""Communication between the processes of a `jax.distributed` job. A single process is a job of size 1."""

__lazy_modules__ = ["jax.experimental"]

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jumpflow.core import devices
from jumpflow.errors import JobError, JumpflowError, cite_parameter
from jumpflow.serialization.model_file import rebuild_dataclass

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def join_job(coordinator: str | None, processes: int | None, process: int | None) -> int:
    """Join a job and return this process's index. Call it before JAX is initialised.

    JAX reads any argument that is `None` from Slurm or Open MPI. A loopback `coordinator` binds only to loopback.
    """
    devices.configure_cpu_devices()
    bind_address = coordinator if (coordinator or "").startswith(("127.", "localhost:", "[::1]")) else None
    try:
        jax.distributed.initialize(
            coordinator, processes, process, choose_local_devices(os.environ), coordinator_bind_address=bind_address
        )
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise JumpflowError(
            f"The job could not start: {cause} Start it with srun or mpirun, or set {cite_parameter('coordinator')}, "
            f"{cite_parameter('processes')} and {cite_parameter('process')} in every process."
        ) from error
    return jax.process_index()


def choose_local_devices(environment: Mapping[str, str]) -> list[int] | None:
    """Return JAX's `local_device_ids`. With `None` it gives each process of a cluster one GPU, and with `[]` all."""
    task_count = environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS")
    is_alone = bool(task_count) and task_count == environment.get("SLURM_STEP_NUM_NODES")
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:  # Under Slurm, mpirun starts one task for all of a machine's ranks.
        is_alone = environment["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    has_single_gpu = len(environment.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1
    return [] if (is_alone or has_single_gpu) and "JAX_LOCAL_DEVICE_IDS" not in environment else None


def all_gather_json(value: Any) -> list[Any]:
    """Return every process's `value`, which must be JSON-serialisable."""
    if jax.process_count() == 1:
        return [value]
    encoded = json.dumps(value, default=lambda array: array.tolist()).encode()
    max_length = multihost_utils.process_allgather(np.int32(len(encoded))).max()
    buffers = multihost_utils.process_allgather(np.frombuffer(encoded.ljust(max_length), np.uint8))
    return [json.loads(buffer.tobytes()) for buffer in buffers]


def broadcast_from_process_zero[Value: DataclassInstance](value: Value) -> Value:
    """Return process 0's version of a dataclass that each process has computed from its local subjects."""
    if jax.process_count() == 1:
        return value
    return rebuild_dataclass(type(value), all_gather_json(asdict(value))[0])


def put_on_mesh(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Return global arrays sharded by `spec`, of which `tree` holds this process's local data."""
    if jax.process_count() == 1:
        return jax.device_put(tree, NamedSharding(mesh, spec), may_alias=False)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), tree)


def fetch_to_host(tree: Any) -> Any:
    """Return NumPy copies of arrays that are sharded only by member, and so fully replicated across processes."""

    def assemble_shards(array: jax.Array) -> np.ndarray:
        copy = np.empty(array.shape, array.dtype)
        for shard in array.addressable_shards:
            copy[shard.index] = shard.data
        return copy

    return jax.tree.map(assemble_shards, tree)


@contextmanager
def translate_distributed_errors() -> Iterator[None]:
    """Raise `JobError` for the failure of a collective operation."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.process_count() == 1 or not any(name in str(error).lower() for name in ("gloo", "nccl", "coordination")):
            raise
        raise JobError(
            "Another process of this job has stopped, so this one stops too. "
            "Restart all processes with the same options to resume from the checkpoint."
        ) from error
