"""Running the HTTP service on loopback, in a thread of the test's process."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

import httpx2
import numpy as np
import polars as pl
from scipy import signal

from jumpflow.server.access import AccessPolicy
from jumpflow.server.app import create_app
from jumpflow.server.launch import bind_socket, create_server
from jumpflow.server.service import Service
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables

TANK_GAIN, TANK_START = 0.5, datetime(2026, 3, 29, 0, 30)


@dataclass
class RunningServer:
    url: str
    client: httpx2.Client
    service: Service
    model: object
    tables: dict

    def post_json(self, path, **body):
        response = self.client.post(f"/api/{path}", json=body)
        assert response.is_success, response.text
        return response.json()

    def select_tables(self, id):
        """Return the server's tables for one series."""
        return {kind: table.filter(pl.col("^(?i)id$") == id) for kind, table in self.tables.items()}


@contextmanager
def start_server(model, tables=None, token=None, state_directory=None):
    service = Service(model, "test", InputTables(**tables or {}), Layout(), state_directory)
    server = create_server(create_app(service, AccessPolicy(token=token)))
    with bind_socket("127.0.0.1", 0, token) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield RunningServer(url, client, service, model, tables)
        finally:
            server.should_exit = True
            thread.join()


def build_tank_tables(seed):
    """Return three runs, read each minute. The level settles at `TANK_GAIN` times the valve, with a lag of 5 min."""
    rng, decay = np.random.default_rng(seed), np.exp(-1 / 5)
    valve = rng.integers(10, 91, (3, 10)).repeat(10, 1)
    level = signal.lfilter([0, TANK_GAIN * (1 - decay)], [1, -decay], valve) + rng.normal(0, 0.2, valve.shape)
    run, minute = np.indices(valve.shape).reshape(2, -1)
    rows = pl.DataFrame({"id": [f"run{index}" for index in run], "time": minute})
    rows = rows.with_columns(time=TANK_START + pl.duration(minutes="time"))
    return {
        "observations": rows.with_columns(level=level.ravel().round(2)),
        "interventions": rows.with_columns(name=pl.lit("valve"), rate=valve.ravel()).gather_every(10),
    }
