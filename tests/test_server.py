"""The API's answers equal Python's, and it refuses what is invalid, unsafe or too large."""

import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import jax.monitoring
import polars as pl
import pytest
import schemathesis
from polars.testing import assert_frame_equal
from servers import start_server
from support import build_training_tables

import jumpflow as jf
from jumpflow import limits
from jumpflow.prediction import status
from jumpflow.server.description import STATUS_TEXTS
from jumpflow.server.json_tables import format_datetimes
from jumpflow.server.request_limits import MAX_BODY_BYTES
from jumpflow.server.warm_up import compile_programs
from jumpflow.tables.writers import format_csv

TOKEN = "0123456789abcdef"
REGIMEN = [{"time": 1, "amount": 150, "interval": 12, "count": 4}]
VALVE_STEP = [{"time": "5min", "name": "valve", "rate": 70}]
REQUESTS = [
    ("drug_server", "forecast", {"horizon": 24, "level": [0.5, 0.9]}),
    ("drug_server", "whatif", {"plans": {"none": None, "more": REGIMEN}, "horizon": "2d", "step": 6}),
    ("drug_server", "attainment", {"plans": {"more": REGIMEN}, "target": "min(DV,36,48)=1..3", "by_subject": True}),
    ("drug_server", "attainment", {"plans": {"more": REGIMEN}, "target": ["max(DV,0,48)=..9"], "subjects": 200}),
    ("drug_server", "plan", {"target": "min(DV,36,48)=1..3", "dose": "dose=0..300", "interval": [8, 12], "tablet": 25}),
    ("plant_server", "whatif", {"plans": {"none": None, "open": VALVE_STEP}}),
    ("plant_server", "plan", {"target": "level=30..30", "dose": ["valve=10..90"], "dose_at": [0, 5], "step": 5}),
]


def convert_to_rows(table):
    return format_datetimes(table).to_dicts()


def assert_same_rows(rows, expected):
    """JSON holds each float64 exactly, and the same code computes both."""
    assert_frame_equal(pl.DataFrame(rows), format_datetimes(expected), check_dtypes=False, rel_tol=1e-9, abs_tol=1e-12)


@pytest.mark.xdist_group("server")
@pytest.mark.parametrize(("fixture", "method", "arguments"), REQUESTS)
def test_answer_equals_python(request, fixture, method, arguments):
    server = request.getfixturevalue(fixture)
    plans = {name: rows and pl.DataFrame(rows) for name, rows in arguments.get("plans", {}).items()}
    python_arguments = arguments | ({"plans": plans} if plans else {})
    id = server.client.get("/api/subjects").json()["ids"][1]
    tables = server.select_tables(id)
    expected = getattr(server.model, method)(**tables, **python_arguments)
    assert_same_rows(server.post_json(method, ids=[id], **arguments), expected)
    sent_tables = {kind: convert_to_rows(table) for kind, table in tables.items()}
    assert_same_rows(server.post_json(method, **sent_tables, **arguments), expected)


def test_request_without_subjects_uses_all_series_and_csv_equals_command_line(drug_server):
    response = drug_server.client.post("/api/whatif?format=csv", json={"plans": {"=1+1": REGIMEN}})
    expected = drug_server.model.whatif(**drug_server.tables, plans={"=1+1": pl.DataFrame(REGIMEN)})
    assert response.text == format_csv(expected) and ",=1+1" not in response.text


def test_best_plan_is_accepted_as_plan(plant_server):
    plan = plant_server.post_json("plan", ids=["run0"], target="level=30..30", dose="valve=10..90", step=5)
    rows = plant_server.post_json("whatif", ids=["run0"], plans={"best": plan})
    assert rows[-1]["point"] == pytest.approx(30, abs=2)


@pytest.mark.xdist_group("test_classifier")
def test_classification_equals_python():
    observations = build_training_tables()[0]
    labels = observations.group_by("id").agg(label=pl.col("x").mean() > 3)
    model = jf.Classifier(steps=5, members=2, verbose=False).fit(observations, labels)
    with start_server(model, {"observations": observations}) as server:
        assert_same_rows(server.post_json("classify"), model.predict_proba(observations))
        assert "/api/whatif" not in server.client.get("/openapi.json").json()["paths"]


@pytest.mark.xdist_group("server")
@pytest.mark.parametrize("fixture", ["drug_server", "plant_server"])
def test_requests_compile_nothing_after_warm_up(request, fixture):
    server, events = request.getfixturevalue(fixture), []

    def record_event(event, duration, **details):
        events.append(event)

    compile_programs(server.service)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        for _, method, arguments in (case for case in REQUESTS if case[0] == fixture):
            server.post_json(method, **arguments | {"horizon": 41})
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert not [event for event in events if "backend_compile" in event]


def test_every_status_has_plain_words():
    statuses = {value for name, value in vars(status).items() if name.isupper() and isinstance(value, str)}
    assert statuses == STATUS_TEXTS.keys()


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "rebound.example"}, 400),
        ({"Host": "localhost.rebound.example"}, 400),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(drug_server, headers, status_code):
    assert drug_server.client.get("/api/model", headers=headers).status_code == status_code


def test_token_guards_every_operation(drug_server):
    with start_server(drug_server.model, drug_server.tables, TOKEN) as server:
        for path, operations in server.client.get("/openapi.json").json()["paths"].items():
            for method in operations:
                for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": b"Bearer \xe9"}):
                    assert server.client.request(method, path.format(name="a"), headers=headers).status_code == 401
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "plant.example"}
        assert server.client.get("/api/subjects", headers=headers).json()["ids"] == ["61", "62", "63"]


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--host", "0.0.0.0"], "JUMPFLOW_TOKEN"), (["--token", "short"], "16 or more"), ([], "another --port")],
)
def test_command_refuses_unsafe_or_busy_address(drug_server, cli, options, message):
    drug_server.model.save("drug.jumpflow")
    exit_status, _, stderr = cli("serve", "drug.jumpflow", "--port", drug_server.client.base_url.port, *options)
    assert exit_status == 2 and message in stderr


def test_text_is_never_a_path_or_pattern(drug_server, tmp_path):
    drug_server.tables["events"].write_csv(path := tmp_path / "events.csv")
    for body in ({"events": str(path)}, {"events": [str(path)]}, {"at": str(path)}, {"plans": {"a": str(path)}}):
        response = drug_server.client.post("/api/whatif", json={"plans": {"a": None}} | body)
        assert response.status_code == 422 and "Input should be" in response.text
    for pattern in ("^.*$", "*", "^($"):
        assert drug_server.client.get("/api/subjects", params={"search": pattern}).json()["ids"] == []
        assert drug_server.client.post("/api/history", json={"ids": [pattern]}).status_code == 404
        for kind in ("observations", "static"):
            response = drug_server.client.post("/api/history", json={kind: [{"id": "a", pattern: 3}]})
            assert response.status_code == 422 and "form of a pattern" in response.json()["detail"]
        assert drug_server.post_json("whatif", ids=[61], plans={pattern: None})[0]["plan"] == pattern
    assert drug_server.client.get("/%2e%2e/app.py").status_code == 404


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("forecast", {"horizon": 1e6, "step": 1}, "forecast values"),
        ("whatif", {"plans": {"a": [{"time": 0, "amount": 1, "interval": 1, "count": 10**6}]}}, "expanded doses"),
        ("forecast", {"static": [{"id": index} for index in range(1001)], "horizon": 1}, "1,001 series"),
        ("forecast", {"static": [{str(index): 1} for index in range(1500)], "horizon": 1}, "cells in a table"),
        ("attainment", {"target": "DV=1..2", "horizon": 9000, "samples": 10_000}, "simulated values"),
        ("forecast", {"ids": ["a" * 100] * (MAX_BODY_BYTES // 100)}, "Too Large"),
    ],
)
def test_request_beyond_limit_is_refused(drug_server, path, body, message):
    response = drug_server.client.post(f"/api/{path}", json=body)
    assert response.status_code == 413 and message in response.text


def test_restricted_limits_expire_and_are_restored():
    with limits.restrict_limits({"queries": 5}, timeout=0), pytest.raises(jf.LimitError, match="timeout of 0 s"):
        time.sleep(0.02)
        limits.check_limit("queries", 1, "")
    limits.check_limit("queries", 6, "")


def test_slow_request_does_not_block_concurrent_ones(plant_server, monkeypatch):
    has_started, may_finish = threading.Event(), threading.Event()

    def block_plan(*tables, **arguments):
        has_started.set()
        assert may_finish.wait(120)
        return pl.DataFrame()

    def request_whatif(rate):
        return plant_server.post_json("whatif", ids=["run0"], plans={"a": None, "b": [{"time": 0, "rate": rate}]})

    monkeypatch.setattr(plant_server.service.model, "plan", block_plan)
    with ThreadPoolExecutor(21) as pool:
        slow = pool.submit(plant_server.post_json, "plan", dose="valve=10..90")
        assert has_started.wait(120)
        answers = list(pool.map(request_whatif, range(20, 40)))
        assert not slow.done()
        may_finish.set()
    assert answers[::5] == list(map(request_whatif, range(20, 40, 5)))


def test_logs_hold_no_readings(drug_server, monkeypatch, caplog, capfd):
    def raise_internal_error(*tables, **arguments):
        raise KeyError(tables[0].readings["value"][0])

    caplog.set_level(logging.DEBUG, "jumpflow")
    monkeypatch.setattr(drug_server.service.model, "forecast", raise_internal_error)
    for value, status_code in ((7.654321, 500), ("7.654321x", 422), ([7.654321], 422)):
        body = {"observations": [{"id": "a", "time": 1, "DV": value}], "horizon": 1}
        assert drug_server.client.post("/api/forecast", json=body).status_code == status_code
    logs = caplog.text + "".join(capfd.readouterr())
    assert "KeyError" in logs and "654321" not in logs


@pytest.mark.parametrize(
    "text", ['{"horizon": NaN}', '{"horizon": 1e999}', '{"\\ud800": 1}', '{"ids": ["\\ud800"]}', "{"]
)
def test_malformed_json_is_a_client_error(drug_server, text):
    response = drug_server.client.post("/api/forecast", content=text, headers={"Content-Type": "application/json"})
    assert response.status_code == 422 and json.loads(response.text)["detail"]


def test_schema_fuzz_finds_no_server_error(drug_server):
    with start_server(drug_server.model, drug_server.tables) as server:
        server.post_json("trackers", name="0", ids=[61])  # The simplest name, which the fuzzer tries first.
        schema = schemathesis.openapi.from_dict(server.client.get("/openapi.json").json())
        operations = [result.ok() for result in schema.get_all_operations()]

        def check_response(case):
            checks = [schemathesis.checks.not_a_server_error, schemathesis.checks.response_schema_conformance]
            case.call_and_validate(base_url=server.url, checks=checks)

        settings = hypothesis.settings(
            max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
            settings(hypothesis.given(operation.as_strategy())(lambda case: check_response(case)))()
        assert len(operations) == 13
