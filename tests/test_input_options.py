"""Options and mapping entries must match something in the tables of a call, unless a fitted model stores them."""

from copy import copy
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from support import build_doses, build_readings, read_records

import jumpflow as jf
from jumpflow.errors import TableError
from jumpflow.tables.layout import Layout
from jumpflow.tables.loader import InputTables, load_records
from jumpflow.tables.reader_config import ReaderConfig
from jumpflow.tables.readers import open_table
from jumpflow.tables.table_parsers import parse_labels
from jumpflow.training.training_data import TrainingData

READINGS = pl.DataFrame({"time": [0, 1], "x": [1.0, 2.0]})
DOSES = pl.DataFrame({"time": [0], "amount": [5.0]})
MAPPING = """
[[observations]]
files = "log{id}.csv"
where = { kind = "level" }
value = "number"
called = "x"
[[interventions]]
files = "log{id}.csv"
where = { kind = "dose" }
amount = "number"
called = "drug"
"""


def read_mapped_file(directory, mapping):
    Path(directory, "log3.csv").write_text("time,kind,number\n0,dose,5\n1,level,2\n")
    Path(directory, "map.toml").write_text(mapping)
    return jf.inspect(directory / "log3.csv", layout=jf.Layout.read(directory / "map.toml")).records


def test_one_mapped_file_supplies_readings_and_doses(tmp_path):
    records = read_mapped_file(tmp_path, MAPPING)
    assert (records.readings["value"].to_list(), records.doses["amount"].to_list()) == ([2], [5])


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        (('interventions]]\nfiles = "log', 'interventions]]\nfiles = "lug'), "No file matches 'lug"),
        (('"dose"', '"doze"'), "No row .* has 'kind' = 'doze'"),
    ],
)
def test_unmatched_entry_is_refused_unless_optional(tmp_path, replacement, cause):
    with pytest.raises(TableError, match=cause):
        read_mapped_file(tmp_path, MAPPING.replace(*replacement))
    assert read_mapped_file(tmp_path, MAPPING.replace(*replacement) + "optional = true").doses.is_empty()


@pytest.mark.parametrize(
    "options",
    [{"ignore": ["z"]}, {"categories": ["x"]}, {"covariates": ["z"]}, {"columns": {"interventions.time": "z"}}],
)
def test_unmatched_option_is_refused_unless_stored(default, options):
    with pytest.raises(TableError, match="matches no column"):
        read_records(READINGS, DOSES, **options)
    with pytest.raises(TableError, match="matches no column"):
        default.readings(build_readings(), layout=jf.Layout(**options))
    model = copy(default)
    model.reader_config_ = replace(default.reader_config_, layout=jf.Layout(**options))
    assert len(model.read_records(InputTables(READINGS)).readings) == 2


@pytest.mark.parametrize(
    "tables",
    [
        {"observations": READINGS},
        {"observations": READINGS.unpivot(index="time")},
        {"events": READINGS.rename({"x": "DV"}).with_columns(DVID=pl.lit("x"))},
    ],
)
def test_limit_of_unknown_variable_is_refused_unless_stored(tables):
    assert len(read_records(**tables, lloq={"X": 0.5}).readings) == 2
    with pytest.raises(TableError, match=r"matches no variable.*have 'x'"):
        read_records(**tables, uloq={"z": 9})
    stored = ReaderConfig(Layout(uloq={"z": 9}).make_options_optional())
    assert len(load_records(InputTables(**tables), stored).readings) == 2


def test_option_may_match_only_a_plan(default):
    plan = DOSES.with_columns(author=pl.lit("clinic"))
    layout = jf.Layout(ignore=["author"])
    result = default.whatif(
        build_readings(), build_doses((1, 2)), plans={"a": None, "b": plan}, horizon=2, layout=layout
    )
    assert set(result["plan"]) == {"a", "b"}


def test_tables_without_ids_join_the_only_series():
    assert read_records(READINGS, DOSES).ids.to_list() == ["1"]
    assert read_records(READINGS, DOSES.with_columns(id=pl.lit("a"))).ids.to_list() == ["a"]
    with pytest.raises(TableError, match="other tables have 2 series"):
        read_records(READINGS.with_columns(id=pl.Series(["a", "b"])), DOSES)


def test_training_data_has_units():
    records = read_records(READINGS, DOSES.with_columns(unit=pl.lit("mg")))
    assert TrainingData.from_records(records).units == {"interventions.dose": "mg"}


def test_names_and_labels_have_one_spelling_across_tables():
    doses = [
        pl.DataFrame({"id": "A", "time": time, "name": name, "amount": 1}) for time, name in enumerate(("Drug", "drug"))
    ]
    assert load_records(InputTables(interventions=doses), ReaderConfig(Layout())).doses["name"].n_unique() == 1
    labels = pl.DataFrame({"id": [1, 2, 3], "label": ["ill", "ILL", "well"]})
    assert parse_labels(open_table(labels, "labels", Layout()))["label"].to_list() == ["ill", "ill", "well"]
