"""The limits on one request. They are far below the library's, so that no client can occupy the process for long."""

MAX_BODY_BYTES = 4_000_000
MAX_TABLE_CELLS = 1_000_000
MAX_TEXT_LENGTH = 200
MAX_ABS_NUMBER = 1e20
MAX_SERIES = 1000
MAX_PLANNED_SERIES = 50
MAX_PLANS = 8
MAX_LIST_LENGTH = 12
MAX_DOSE_TIMES = 500
MAX_DRAWS = 10_000
MAX_TRACKERS = 1000
MAX_TRACKER_RECORDS = 20_000
MAX_RECORDS_PER_UPDATE = 5000
WORKER_COUNT = 8
TIMEOUT_SECONDS = 60

WORK_LIMITS = {
    "expanded doses": 20_000,
    "steady states": 1000,
    "queries": 200_000,
    "forecast values": 100_000,
    "forecast steps": 200_000,
    "simulated values": 30_000_000,
    "simulated events": 200_000_000,
    "simulated events of one series": 20_000_000,
    "cells in a timeline": 20_000_000,
    "solver steps": 2_000_000,
    "solver steps in one gap": 100_000,
}
"""These replace the entries of `jumpflow.limits.LIMITS`."""
