"""Parsing of tables, and the errors for invalid ones."""

import logging
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import (
    NAN,
    assert_different_forecast,
    assert_same_forecast,
    build_doses,
    build_frame,
    build_query,
    build_readings,
    build_training_tables,
    build_unscaled_timeline,
    read_records,
)

import jumpflow as jf
from jumpflow.data.scaling import DataScaler
from jumpflow.data.statistics import DatasetStatistics
from jumpflow.tables.loader import InputTables, parse_sources
from jumpflow.tables.plan_reader import read_plan
from jumpflow.tables.reader_config import ReaderConfig


def build_scaler(*tables):
    return DataScaler.from_statistics(DatasetStatistics.from_records(read_records(*tables)))


def test_wide_and_long_observations_agree():
    wide = build_frame("id time x y", ("a", 0, 1.0, NAN), ("a", 1, 2.0, 5.0))
    long = build_frame(
        "ID Time Variable Value", ("a", 1, "y", 5), ("a", 0, "x", 1), ("a", 1, "x", 2), ("a", 2, "x", None)
    )
    assert sorted(read_records(wide).readings.rows()) == sorted(read_records(long).readings.rows())


def test_wide_and_long_interventions_agree():
    wide = build_frame("id time drug other", ("A", 0, 1.0, None), ("A", 2, -3.0, None))
    assert read_records(None, wide).doses.equals(read_records(None, build_doses((0, 1), (2, -3))).doses)


def test_summary_counts_merged_and_skipped_rows():
    records = read_records(
        build_readings(times=(1, 1), x=(2, 9)),
        pl.concat([build_doses((0, NAN), (1, 2)), build_doses((0, 1), id="new")]),
    )
    assert records.readings["value"].to_list() == [5.5]
    assert records.format_summary() == (
        "2 series, 1 readings, 2 interventions; 1 rows with an empty dose skipped; 1 repeated readings averaged; "
        "1 series without a reading"
    )


def test_parsing_sources_twice_gives_equal_notes():
    config = ReaderConfig(jf.Layout(missing=["error"]))
    table = build_frame(
        "id time variable value", ("a", "13/01/2024 10:00", "x", "error"), ("a", "14/01/2024", "x", "1")
    )
    sources = InputTables(table).open_sources(config.layout)
    expected = {
        "dates without a time taken as midnight": 1,
        "cells declared as missing values": 1,
        "empty readings skipped": 1,
    }
    assert parse_sources(sources, config).notes == parse_sources(sources, config).notes == expected


def test_date_order_of_earlier_table_applies_to_later_one():
    records = read_records(
        build_frame("id time x", ("a", "01/13/2024", 1)), build_frame("id time drug", ("a", "02/01/2024", 1))
    )
    assert (records.time_axis.kind, records.time_axis.date_order) == ("dates", "mdy")
    assert records.time_axis.format_times(records.doses["time"].to_numpy()).item() == datetime(2024, 2, 1)


@pytest.mark.parametrize("dropped_columns", [[], ["id"]])
def test_skipped_plan_rows_are_logged(caplog, dropped_columns):
    plan = build_doses((3, 1), (4, NAN)).drop(dropped_columns)
    with caplog.at_level(logging.INFO, "jumpflow"):
        assert len(read_plan(plan, read_records(build_readings()), ReaderConfig())) == 1
    assert caplog.messages == ["plan: 1 rows with an empty dose skipped."]


def test_rates_are_summed_and_end_at_exactly_zero():
    timeline = build_unscaled_timeline(build_doses((0.1, NAN, 0.1, 0.2), (0.1, NAN, 0.2, 0.5), (0.3, NAN, 0.1, 0.1)))
    np.testing.assert_allclose(timeline.time[1:], [0.1, 0.4, 0.6])  # Nothing changes at 0.3, which is 0.1 + 0.2.
    np.testing.assert_allclose(timeline.rate[timeline.entry[1:], 0], [0.3, 0.2, 0], rtol=1e-6)


def test_scalers_ignore_missing_values():
    x, y = build_scaler(build_readings(x=(1, NAN, 3), y=(7, NAN, NAN))).variables
    assert (x.center, y.center) == (2, 7)
    assert 0 < x.scale < np.inf and 0 < y.scale < np.inf


@pytest.mark.parametrize(
    ("sample_values", "is_dosed_first", "is_log_scaled", "is_concentration"),
    [
        (lambda rng: rng.normal(100, 15, 200), True, False, False),
        (lambda rng: rng.uniform(0, 1, 200), False, False, False),
        (lambda rng: rng.lognormal(0, 2, 200), False, True, False),
        (lambda rng: rng.lognormal(0, 0.7, 200), True, True, True),
    ],
)
def test_log_scale_depends_on_distribution(sample_values, is_dosed_first, is_log_scaled, is_concentration):
    values, doses = sample_values(np.random.default_rng(0)), build_doses((0 if is_dosed_first else 100, 1))
    (scaler,) = build_scaler(build_readings(times=np.arange(1, 201), x=values), doses).variables
    assert (scaler.floor is not None, scaler.concentration) == (is_log_scaled, is_concentration)
    np.testing.assert_allclose(scaler.decode_values(scaler.encode_values(values)), values)


def test_pooled_shard_statistics_match_unsharded_ones():
    tables, is_first_shard = build_training_tables(), pl.col("id") < "s17"
    first, second = (
        DatasetStatistics.from_records(read_records(*(table.filter(predicate) for table in tables)))
        for predicate in (is_first_shard, ~is_first_shard)
    )
    pooled, unsharded = DataScaler.from_statistics(first + second), build_scaler(*tables)
    assert pooled.median_interval == pytest.approx(unsharded.median_interval)
    for kind in ("variables", "interventions", "covariates"):
        for actual, expected in zip(getattr(pooled, kind), getattr(unsharded, kind), strict=True):
            assert vars(actual) == {name: pytest.approx(value) for name, value in vars(expected).items()}


def test_dates_count_in_the_time_unit():
    doses = build_frame("id time name rate duration", ("a", "2024-03-01 10:00", "d", 2, "90min"))
    for unit, span in ((None, 1.5), ("min", 90)):
        ((start, rate, end),) = read_records(None, doses, time_unit=unit).doses.select("time", "rate", "end").rows()
        assert (rate, end - start) == (2, pytest.approx(span))


@pytest.mark.parametrize(
    ("kind", "text", "expected_fragments"),
    [
        ("o", "id,time,x\na,0,1\na,NaN,2\n", ["row 3", "'time'", "missing"]),
        ("o", "id,time,x\na,0,1\n\na,1,high\n", ["row 4", "'x'", "Layout(missing=['high'])"]),
        ("o", "id,time,x,state\na,0,1,checked\n", ["row 2", "'state'", "Layout(ignore=['state'])", "`static`"]),
        ("o", "id,time,x\na,2024-01-13,1\na,2024-01-14,1\nTotal,5,7\n", ["row 4", "'time'"]),
        ("o", "id,time,x\na,0,inf\n", ["row 2", "'x'", "infinite"]),
        ("o", "id,time,x\n,0,1\n", ["row 2", "'id'", "empty"]),
        ("o", "patient,time,x\na,0,1\n", ["'id'", "Layout(columns={'id': 'NAME'})"]),
        ("o", "id,time,x,x\na,0,1,2\n", ["two columns", "'x'"]),
        ("o", "id,time,x\na,0,1,5\n", ["row 2", "no header"]),
        ("o", 'id,time,x\na,0,"1\nb,1,2\n', ["row 2", "quotation"]),
        ("o", "id,time,x\na,01/02/2024 10:00,1\n", ["row 2", "'time'", "Layout(date_order='dmy')"]),
        ("o", "id,time,x\na,2024-02-30 10:00,1\n", ["row 2", "'time'"]),
        ("o", 'id,time,x\na,0,"1,234"\n', ["row 2", "'x'", "Layout(decimal=',')"]),
        ("o", "", ["empty"]),
        ("i", "id,time,name,amount\na,0,d,5mg\n", ["row 2", "'amount'", "'5mg'"]),
        ("i", "id,time,name,rate,duration\na,0,d,NaN,1\n", ["row 2", "'rate'", "no dose"]),
        ("i", "id,time,name,rate,duration\na,0,d,1,-1\n", ["row 2", "'duration'", "negative"]),
        ("i", "id,time,name,amount,rate,duration\na,0,d,5,1,2\n", ["row 2", "'amount'", "rate times"]),
        ("i", "id,time,name,amount,rate\na,0,d,5,-1\n", ["row 2", "'amount'", "sign"]),
        ("i", "id,time,name,amount\na,2024-01-01,d,1\n", ["row 2", "'time'", "dates"]),
        ("i", "id,time,drug,amount\na,0,d,1\n", ["Layout(columns={'name': 'NAME'})"]),
        ("s", "id,age\na,50\nb,> 89\nc,60\n", ["row 3", "'age'", "Layout(missing=['> 89'])"]),
        ("s", "id,age\na,50\na,51\n", ["row 3", "'id'", "one row"]),
    ],
)
def test_invalid_table_error_names_location_and_remedy(tmp_path, kind, text, expected_fragments):
    path = tmp_path / "invalid.csv"
    path.write_text(text)
    readings = build_readings("a")
    with pytest.raises(jf.TableError) as raised:
        read_records(*{"o": [path], "i": [readings, path], "s": [readings, None, path]}[kind])
    assert [fragment for fragment in [path.name, *expected_fragments] if fragment not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("text", "expected_option"),
    [
        ("id,time,x\na,0,1\na,1,too high\n", "--missing 'too high'"),
        ("patient,time,x\na,0,1\n", "--column id=NAME"),
        ("id,time,x,state\na,0,1,checked\n", "--ignore state"),
    ],
)
def test_command_line_error_names_option(cli, tmp_path, text, expected_option):
    (tmp_path / "o.csv").write_text(text)
    status, _, stderr = cli("inspect", "--observations", "o.csv")
    assert status == 2 and expected_option in stderr


def test_declared_texts_and_codes_are_missing():
    table = build_frame("id time x", *(("a", time, cell) for time, cell in enumerate(["1", "ERROR", "NA", "-99", "2"])))
    assert read_records(table, missing=["error", "-99"]).readings["value"].to_list() == [1, 2]


def test_columns_can_be_mapped():
    records = read_records(
        build_frame("Subject t x", ("a", 3, 1)),
        build_frame("Subject at drug", ("a", 4, 2)),
        columns={"id": "subject", "time": "t", "interventions.time": "at"},
    )
    assert (records.readings["time"].item(), records.doses["time"].item()) == (3, 4)


@pytest.mark.parametrize(
    ("convert_table", "expected_type"),
    [(pl.DataFrame.to_pandas, pd.DataFrame), (pl.DataFrame.to_arrow, pa.Table), (pl.DataFrame.lazy, pl.DataFrame)],
)
def test_result_has_type_of_input_tables(default, convert_table, expected_type):
    tables = build_readings(), build_doses((1, 2))
    result = default.forecast(*map(convert_table, tables), at=convert_table(build_query(5, 3)))
    assert isinstance(result, expected_type)
    assert list(pl.DataFrame(result).select("time", "variable").rows()) == [(5, "x"), (5, "y"), (3, "x"), (3, "y")]
    assert_same_forecast(pl.DataFrame(result), default.forecast(*tables, at=build_query(5, 3)))


def test_pandas_dates_and_spans_are_read():
    start = pd.Timestamp("2024-03-31 00:30", tz="Europe/London")
    doses = pd.DataFrame({"id": [7.0], "time": [start], "name": "d", "rate": 1, "duration": [timedelta(minutes=90)]})
    ((subject, time, end),) = read_records(None, doses).doses.select("id", "time", "end").rows()
    assert (subject, time, end) == ("7", start.timestamp() / 3600, start.timestamp() / 3600 + 1.5)


def test_horizon_steps_by_median_interval_from_last_reading(default):
    assert default.forecast(build_readings(), horizon=2.5).filter(variable="x")["time"].to_list() == [3, 4, 4.5]


@pytest.mark.xdist_group("imode")
def test_dated_tables_give_dated_forecasts():
    readings, doses, static = build_training_tables()
    datetimes = (datetime(2024, 5, 1) + pl.duration(microseconds=(pl.col("time") * 3.6e9).round())).alias("time")
    tables = (
        readings.with_columns(datetimes),
        doses.with_columns(datetimes, pl.format("{}h", "duration").replace("NaNh", None)),
        static,
    )
    model = jf.Forecaster(model="imode", horizon="4h", objective="filter", steps=10, verbose=False).fit(*tables)
    result = model.forecast(build_readings().with_columns(datetimes), horizon="90min").filter(variable="x")
    assert result["time"].to_list() == [datetime(2024, 5, 1, 3), datetime(2024, 5, 1, 3, 30)]
    with pytest.raises(jf.TableError, match="numbers"):
        model.forecast(build_readings(), horizon="1h")


def test_unknown_category_takes_population_value(default):
    def forecast_with_static(*rows):
        return default.forecast(
            build_readings(), None, build_frame("id sex", *rows) if rows else None, at=build_query(3)
        )

    assert_same_forecast(forecast_with_static(), forecast_with_static(("A", "other")))
    assert_same_forecast(forecast_with_static(("A", "f")), forecast_with_static(("A", "F")))
    assert_different_forecast(forecast_with_static(), forecast_with_static(("A", "f")))


def test_unknown_names_are_rejected_at_forecast_time(default):
    with pytest.raises(jf.TableError, match=r"row 1, column 'name'.*no intervention 'durg', only 'drug'"):
        default.forecast(build_readings(), build_doses((0, 1)).with_columns(name=pl.lit("durg")), horizon=1)
    with pytest.raises(jf.TableError, match="no variable 'z'"):
        default.forecast(build_readings().rename({"x": "z"}), horizon=1)


CANONICAL_CSV = "id,time,heart rate\nZoë,2024-02-13 08:00:00,1234.5\n007,2024-03-01 21:15:00,-0.25\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CANONICAL_CSV, "utf-8-sig"),
        (CANONICAL_CSV, "cp1252"),
        (CANONICAL_CSV.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (CANONICAL_CSV.replace("-0.25", "\u22120.25"), "utf-8"),
        (CANONICAL_CSV.replace(",", ";").replace(".", ",").replace("1234", "1.234"), "utf-8"),
        ("Ward 3, export\n\n" + CANONICAL_CSV.replace("id,time", " ID , Time").replace("\n0", "\n,,\n0"), "utf-8"),
        (CANONICAL_CSV.replace("2024-02-13", "13/02/2024").replace("2024-03-01", "01/03/2024"), "utf-8"),
        (
            CANONICAL_CSV.replace("2024-02-13 08:00:00", "2/13/24 8:00 AM").replace(
                "2024-03-01 21:15:00", "3/1/24 9:15 PM"
            ),
            "utf-8",
        ),
        (CANONICAL_CSV.replace("2024-02-13", "13-Feb-2024").replace("2024-03-01", "1 March 2024"), "utf-8"),
    ],
)
def test_csv_dialects_give_equal_readings(tmp_path, text, encoding):
    (tmp_path / "o.csv").write_bytes(text.encode(encoding))
    records = read_records(tmp_path / "o.csv")
    rows = records.readings.with_columns(records.time_axis.format_times(records.readings["time"].to_numpy()))
    assert rows.select("id", "time", "variable", "value").rows() == [
        ("Zoë", datetime(2024, 2, 13, 8), "heart rate", 1234.5),
        ("007", datetime(2024, 3, 1, 21, 15), "heart rate", -0.25),
    ]
