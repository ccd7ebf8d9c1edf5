"""Series that are tracked through the API."""

import shutil
import subprocess
import sys
from datetime import timedelta

import httpx2
import pytest
from servers import TANK_GAIN, TANK_START, start_server
from test_server import assert_same_rows

import jumpflow as jf
from jumpflow.server import tracker_store

FIRST_UPDATE = {
    "doses": [{"time": 0, "name": "dose", "amount": 100}],
    "readings": [{"time": 2, "values": {"DV": 3.1}}, {"time": 90, "values": {"DV": None}}],
}


def test_tracker_equals_python_and_controls_plant(plant_server):
    expected = plant_server.model.track(**plant_server.select_tables("run1"))
    plant_server.post_json("trackers", name="tank-1", ids=["run1"])
    time = TANK_START + timedelta(minutes=100)
    expected.observe(time, {"level": 21.5})
    expected.dose(time, "valve", rate=40)
    plant_server.post_json(
        "trackers/tank-1/records",
        readings=[{"time": time.isoformat(), "values": {"level": 21.5}}],
        doses=[{"time": time.isoformat(), "name": "valve", "rate": 40}],
    )
    assert_same_rows(plant_server.post_json("trackers/tank-1/forecast"), expected.forecast())
    arguments = {"target": "level=25..25", "dose": "valve=10..90", "step": 5}
    plan = plant_server.post_json("trackers/tank-1/plan", **arguments)
    assert_same_rows(plan, expected.plan(**arguments))
    assert plan[0]["rate"] == pytest.approx(25 / TANK_GAIN, rel=0.1)


def test_first_move_counts_from_rate_recorded_with_first_reading(plant_server):
    tracker = plant_server.model.track()
    tracker.dose(TANK_START, "valve", rate=50)
    tracker.observe(TANK_START, {"level": 0})
    plan = tracker.plan(target="level=44..44", dose="valve=10..90", move_limit={"valve": 2})
    assert plan["rate"][0] == pytest.approx(52)


def test_update_is_atomic_and_retry_has_no_effect(drug_server):
    drug_server.post_json("trackers", name="a")
    drug_server.post_json("trackers/a/records", **FIRST_UPDATE, sequence=1)
    expected = drug_server.post_json("trackers/a/forecast")
    drug_server.post_json("trackers/a/records", **FIRST_UPDATE, sequence=1)
    dose = {"time": 3, "name": "dose", "amount": 50}
    for update, status_code in (
        ({"doses": [dose], "sequence": 1}, 409),
        ({"doses": [dose], "readings": [{"time": 4, "values": {"unknown": 1}}]}, 422),
        ({"doses": [dose], "readings": [{"time": 1.7e9, "values": {"DV": 1}}]}, 413),
        ({"doses": [dose], "readings": [{"time": "2026-01-01T00:00", "values": {"DV": 1}}]}, 422),
    ):
        assert drug_server.client.post("/api/trackers/a/records", json=update).status_code == status_code
    assert drug_server.client.post("/api/trackers", json={"name": "a"}).status_code == 409
    assert drug_server.post_json("trackers/a/forecast") == expected


def test_trackers_are_bounded_and_their_directory_is_exclusive(drug_server, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker_store, "MAX_TRACKERS", 2)
    monkeypatch.setattr(tracker_store, "MAX_TRACKER_RECORDS", 1)
    with start_server(drug_server.model, state_directory=(directory := tmp_path / "state")) as server:
        responses = [server.client.post("/api/trackers", json={"name": name}) for name in ("../a", "a", "A", "b")]
        assert [response.status_code for response in responses] == [422, 201, 201, 409]
        assert server.client.post("/api/trackers/a/records", json=FIRST_UPDATE).status_code == 413
        assert server.client.delete("/api/trackers/a").status_code == 204
        assert len([*directory.glob("*.tracker")]) == 1
        with pytest.raises(jf.JumpflowError, match="Another server"):
            tracker_store.TrackerStore(drug_server.model, directory)
        shutil.rmtree(directory)
        assert server.client.post("/api/trackers", json={"name": "b"}).status_code == 507
        assert [tracker["name"] for tracker in server.client.get("/api/trackers").json()] == ["A"]


def test_acknowledged_reading_survives_kill(drug_server, tmp_path):
    drug_server.model.save(path := tmp_path / "drug.jumpflow")
    command = [sys.executable, "-m", "jumpflow", "serve", path, "--port", "0", "--state-dir", tmp_path / "state"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().removeprefix("Ready: ").strip()
            with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
                client.post("api/trackers", json={"name": "bed-4"}).raise_for_status()
                client.post("api/trackers/bed-4/records", json=FIRST_UPDATE | {"sequence": 7}).raise_for_status()
        finally:
            process.kill()
        assert process.communicate() == ("", "Compiling the model.\n") and url.startswith("http://127.0.0.1:")
    expected = drug_server.model.track()
    expected.dose(0, "dose", 100)
    expected.observe(2, {"DV": 3.1})
    with start_server(drug_server.model, state_directory=tmp_path / "state") as server:
        assert server.post_json("trackers/bed-4/records", **FIRST_UPDATE, sequence=7)["is_stored"]
        assert_same_rows(server.post_json("trackers/bed-4/forecast"), expected.forecast())
