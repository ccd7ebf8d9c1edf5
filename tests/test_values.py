"""The meaning of cells and columns: covariates, censoring, spellings, repeated rows, and what `inspect` shows."""

import json
import unicodedata

import numpy as np
import polars as pl
import pytest
from support import assert_same_forecast, build_doses, build_frame, build_query, build_readings, read_records

import jumpflow as jf
from jumpflow.data.merging import unify_names
from jumpflow.data.records import KnownNames
from jumpflow.tables.loader import InputTables, load_records
from jumpflow.tables.reader_config import ReaderConfig

DV, TIME, ID = pl.col("DV"), pl.col("TIME"), pl.col("ID")
IS_READING = pl.col("EVID") == 0
NOISE = pl.col("noise")


def build_study(subject_count=12, times=(0.5, 1, 2, 4, 8, 12, 25, 26, 30, 36), **columns):
    """Return an event table with oral doses at 0 and 24, and the extra `columns`."""
    rng, rows = np.random.default_rng(3), []
    for subject in range(1, subject_count + 1):
        scale, rate = rng.lognormal([2, -2], 0.3)
        rows += [(subject, float(time), 100.0 * (1 + subject % 3), 1, None) for time in (0, 24)]
        for time in times:
            curve = sum(np.exp(-rate * age) - np.exp(-1.5 * age) for age in (time, time - 24) if age > 0)
            rows.append((subject, float(time), None, 0, scale * curve))
    table = pl.DataFrame(rows, ["ID", "TIME", "AMT", "EVID", "truth"], orient="row").sort("ID", "TIME")
    table = table.with_columns(noise=rng.normal(size=len(table)), other_noise=rng.normal(size=len(table)))
    table = table.with_columns(DV=(pl.col("truth") * (0.15 * NOISE).exp()).round(3))
    return table.with_columns(**columns).drop("truth", "noise", "other_noise")


def list_covariates(records):
    return records.covariates.drop("id", "time").columns


def write_csv(directory, text):
    (path := directory / "table.csv").write_text(text, "utf-8")
    return path


DERIVED_COLUMNS = {
    "logarithm": DV.log().round(2),
    "filled_logarithm": DV.log().fill_null(0),
    "reciprocal": 1 / DV,
    "per_dose": DV / pl.col("AMT").first().over("ID"),
    "change": DV - DV.drop_nulls().first().over("ID"),
    "previous": DV.forward_fill().shift().over("ID"),
    "text_copy": pl.when(DV < 1).then(pl.lit("<1")).otherwise(DV.cast(pl.String)),
    "low_marker": (DV < 2).cast(pl.Int8),
    "low_text": pl.when(DV < 2).then(pl.lit("L")),
    "peak": DV.max().over("ID"),
    "model_curve": pl.col("truth"),
    "misfit": pl.when(IS_READING).then(NOISE).otherwise(0),
    "position": pl.int_range(pl.len()) + 40,
    "draw": IS_READING.cum_sum().over("ID"),
    "since": TIME % 24,
    "minutes": TIME * 60,
    "row_type": pl.when(IS_READING).then(pl.lit("sample")).otherwise(pl.lit("dose")),
    "barcode": pl.format("S{}-{}", ID, TIME),
    "ETA1": ID / 7 - 1,
    "CL": ID / 3,
    "CWRES": NOISE,
}
GENUINE_COLUMNS = {
    "weight": 60 + ID + TIME // 12,
    "age_days": 20 + 3 * ID + TIME / 24,
    "creatinine": 80 + 5 * pl.col("other_noise"),
    "fed": (TIME >= 24).cast(pl.Int8),
    "formulation": pl.when(TIME >= 24).then(pl.lit("tablet")).otherwise(pl.lit("solution")),
    "baseline": DV.drop_nulls().first().over("ID"),
    "PRED": ID % 2,  # Prednisone.
    "K": 4 + ID / 20,  # Potassium.
}


def test_derived_columns_are_excluded_and_reported():
    records = read_records(events=build_study(**DERIVED_COLUMNS))
    assert list_covariates(records) == []
    assert [name for name in DERIVED_COLUMNS if repr(name) not in records.format_summary()] == []


def test_genuine_covariates_are_kept():
    assert list_covariates(read_records(events=build_study(**GENUINE_COLUMNS))) == list(GENUINE_COLUMNS)


def test_common_trend_with_readings_is_not_derivation():
    times = np.arange(1.0, 15)
    table = pl.DataFrame({"ID": 1, "TIME": times, "DV": 50 * np.exp(-0.2 * times), "WT": 70 + 0.1 * times})
    assert list_covariates(read_records(events=table)) == ["WT"]


def test_transform_is_excluded_from_small_table_unless_declared():
    table = build_study(1, (1, 2, 4, 8), Y2=DV.log10())
    assert list_covariates(read_records(events=table)) == []
    assert list_covariates(read_records(events=table, covariates=["y2"])) == ["Y2"]


def test_fitted_model_keeps_its_covariates_and_drops_changing_unknown_columns():
    layout = jf.Layout(covariates=["TAD"])
    config = ReaderConfig(layout, KnownNames(["DV"], ["dose"], ["TAD"]))
    covariates = load_records(InputTables(events=build_study(1, (1, 2), TAD=TIME % 24, Z=1 / DV)), config).covariates
    assert covariates["TAD"].to_list() == [0, 1, 2, 0]
    assert covariates["Z"].count() == 0


def test_later_reading_cannot_reach_forecast_through_extra_column(default):
    def forecast_with_future(value):
        rows = [("A", 0, 1.0, "x", 0, 1.0), ("A", 1, 2.0, "x", 0, 2.0), ("A", 2.3, None, None, 2, value)]
        events, static = build_frame("id time dv dvid evid copy", *rows), build_frame("id sex weight", ("A", "f", 70))
        return default.forecast(static=static, events=events, at=build_query(3))

    assert_same_forecast(forecast_with_future(2.0), forecast_with_future(50.0), 1e-9)


def test_static_bookkeeping_columns_are_excluded():
    rows = [(f"p{index}", index + 1, 0.1 * index - 0.4, "ok", 50 + index % 4) for index in range(10)]
    assert list_covariates(read_records(static=build_frame("id n eta_CL Comment age", *rows))) == ["age"]


def test_columns_that_equations_name_are_not_excluded():
    equations = jf.Equations.from_dict(
        {"parameters": {"V": 10}, "states": {"central": "-CLI / V * central"}, "outputs": {"DV": "central / V"}}
    )
    config = jf.Forecaster(model=equations).get_training_config()
    assert list_covariates(load_records(InputTables(events=build_study(2, CLI=ID / 3, KAI=ID / 2)), config)) == ["CLI"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["61", "-99", "84"], [61, None, 84]),
        (["61", "999", "84"], [61, None, 84]),
        (["-120", "-99", "30"], [-120, -99, 30]),
        (["410", "999", "1500"], [410, 999, 1500]),
        (["58 kg", "91.5KG", "77"], [58, 91.5, 77]),
        (["Female", "female ", "FEMALE", "female"], ["female"] * 4),
        (["male", "male.", "male\x00", "female"], ["male"] * 3 + ["female"]),
        (["41 years", "58 y", "7 Yrs"], [41, 58, 7]),
        (["Zürich", unicodedata.normalize("NFD", "Zürich")], ["Zürich"] * 2),
        (["5 mg", "placebo", "5 mg", "5 mg"], ["5 mg", "placebo", "5 mg", "5 mg"]),
        (["10 mg", "20 mg", "placebo"], ["10 mg", "20 mg", "placebo"]),
        (["1A", "2B", "3A"], ["1A", "2B", "3A"]),
    ],
)
def test_covariate_cells(cells, expected):
    static = pl.DataFrame({"id": range(len(cells)), "z": cells})
    assert read_records(static=static).covariates["z"].to_list() == expected


def test_covariate_is_converted_to_stored_unit():
    def read_weights(*cells, **options):
        return read_records(static=pl.DataFrame({"id": range(len(cells)), "Weight": cells}), **options)

    units = read_weights("3.1 kg", "2.4 kg").units
    assert read_weights("2900 g", units=units).covariates["Weight"].to_list() == pytest.approx([2.9])
    assert read_weights("2.9", units=units).covariates["Weight"].to_list() == [2.9]
    with pytest.raises(jf.TableError, match=r"in 'lb', but the model's .* in 'kg'"):
        read_weights("7 lb", units=units)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("observations", "```csv\nid,time,x\na,0,1\na,1,4\n```\n"),
        ("observations", "| id | time | x |\n|---|--:|:--|\n| a | 0 | 1 |\n| a | 1 | 4 |\n"),
        ("observations", "id,time,x\n,[min],[mg/L]\na,0,1\na,1,4\n"),
        ("observations", "time,x\ns,bar\n0,1\n1,4\nTotal,5\n"),
        ("observations", "id,time,x\na,0,1\na,1,4\nTotal,,5\nMean,,2.5\n"),
        ("static", "id,x\na,1\nb,4\nTotal,5\nMean,2.5\n"),
    ],
)
def test_rows_around_data_are_skipped(tmp_path, kind, text):
    records = read_records(**{kind: write_csv(tmp_path, text)})
    values = records.covariates["x"] if kind == "static" else records.readings["value"]
    assert values.to_list() == [1, 4]


@pytest.mark.parametrize(
    ("kind", "text", "fragment"),
    [
        ("static", "id,weight\na,58 kg\nb,150 lb\n", "units 'kg', 'lb'"),
        ("static", "id,weight\na,58\nb,62\nTotal,125\n", "row 4.*summary"),
        ("interventions", "id,time,rate\n,date,mg/min\na,2024-01-13,2\n", "row 2.*'mg/min', but times are in 'h'"),
        ("static", "id,WT,wt\na,58,60\n", "one name"),
        ("observations", "id,time,Flow,flow\na,0,1,2\n", "one name"),
        ("observations", "id,time,x\na,0,875\na,1,1.100\n", "thousands"),
        ("observations", "id\ttime\tx\na\t0\t875\na\t1\t1.125\n", "thousands"),
        ("observations", "id,time,x\na,0,52\na,1,LOW\n", "row 3.*no limit.*lloq"),
    ],
)
def test_ambiguous_table_is_refused(tmp_path, kind, text, fragment):
    with pytest.raises(jf.TableError, match=fragment):
        read_records(**{kind: write_csv(tmp_path, text)})


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["875", "1.100"], {"decimal": ","}, [875, 1100]),
        (["875", "1.100"], {"decimal": "."}, [875, 1.1]),
        (["875", "1.100", "0.25"], {}, [875, 1.1, 0.25]),
        (["3", "1.250", "12"], {}, [3, 1.25, 12]),
        (["6.5", "-999", "7"], {}, [6.5, 7]),
        (["6.5", "Low"], {"missing": ["low"]}, [6.5]),
    ],
)
def test_reading_cells(tmp_path, cells, options, expected):
    text = "id,time,x\n" + "".join(f"a,{time},{cell}\n" for time, cell in enumerate(cells))
    assert read_records(write_csv(tmp_path, text), **options).readings["value"].to_list() == expected


@pytest.mark.parametrize("is_long", [False, True])
def test_censored_readings_take_their_limits(is_long):
    cells = ["5,5", "Low", "< 2,5", "HIGH", ">30", "<BLQ", "BLQ (<1,5)"]
    table = pl.DataFrame({"id": "a", "time": range(len(cells)), "sugar": cells})
    table = table.unpivot(index=["id", "time"]) if is_long else table
    readings = read_records(table, lloq={"Sugar": 2.2, "": 9}, uloq={"": 22}).readings
    assert readings["value"].to_list() == [5.5, 2.2, 2.5, 22, 30, 2.2, 1.5]
    assert readings["censored"].to_list() == [0, 1, 1, -1, -1, 1, 1]


def test_spellings_of_name_are_one_name():
    names = ["Héparin Na", "héparin  na", unicodedata.normalize("NFD", "HÉPARINNA"), "Héparin Na"]
    doses = pl.DataFrame({"id": "a", "time": range(4), "name": names, "amount": 1})
    assert read_records(None, doses).doses["name"].to_list() == ["Héparin Na"] * 4
    assert unify_names(read_records(None, [doses[:1], doses[1:2]])).doses["name"].n_unique() == 1
    known_names = KnownNames([], names[:2], [])  # A model of a released version may have both.
    records = load_records(InputTables(None, doses[:2]), ReaderConfig(known_names=known_names))
    assert records.doses["name"].to_list() == names[:2]


@pytest.mark.parametrize("rates", [(0, 6), (6, 0)])
def test_last_tied_held_rate_applies(rates):
    doses = build_frame("id time name rate", ("a", 0, "d", 2), *(("a", 4, "d", rate) for rate in rates))
    assert read_records(None, doses).doses.sort("time")["rate"].to_list() == [2, rates[-1]]


def test_duplicate_doses_and_similar_ids_are_kept_and_reported():
    readings = pl.concat([build_readings("4"), build_readings("4.0"), build_readings("40")])
    records = read_records(readings, build_doses((1, 5), (1, 5), (1, 3), id="4"))
    assert (len(records.ids), records.doses["amount"].sum()) == (3, 13)
    assert "1 exact duplicates of another dose" in records.format_summary()
    assert "('4', '4.0')" in records.format_summary()


@pytest.mark.parametrize(("observed_id", "other_id"), [("007", "7"), ("7", "7.0"), ("P1", "p1")])
def test_table_with_other_spelling_of_id_is_refused(observed_id, other_id):
    readings = build_readings(observed_id)
    doses = build_doses((1, 5), id=other_id)
    for tables in ({"interventions": doses}, {"static": pl.DataFrame({"id": [other_id], "weight": [70]})}):
        with pytest.raises(jf.TableError, match=f"row 1.*{other_id!r}, but some have {observed_id!r}"):
            read_records(readings, **tables)
    assert len(read_records(readings, pl.concat([doses, build_doses((1, 5), id=observed_id)])).ids) == 2


def build_repeated_readings(means, noise_sd, is_adjacent):
    """Return 3 series at 6 times, with one reading per time for each of `means`."""
    rng = np.random.default_rng(0)
    rows = [
        (f"s{series}", time, mean * (1 + 0.05 * series + 0.02 * time) + rng.normal(0, noise_sd))
        for mean in means
        for series in range(3)
        for time in range(6)
    ]
    table = build_frame("id time x", *rows)
    return table.sort("id", "time", maintain_order=True) if is_adjacent else table


@pytest.mark.parametrize("is_adjacent", [True, False])
def test_designed_triplicates_are_averaged(is_adjacent):
    table = build_repeated_readings([400] * 3, 6, is_adjacent)
    expected = table.group_by("id", "time").mean().sort("id", "time")["x"]
    np.testing.assert_allclose(read_records(table).readings.sort("id", "time")["value"], expected)


@pytest.mark.parametrize(
    ("means", "is_adjacent", "fragment"),
    [([120, 90], True, "different variables"), ([10, 20], False, "occasions"), ([50] * 12, True, "rounded")],
)
def test_many_conflicting_readings_are_refused(means, is_adjacent, fragment):
    with pytest.raises(jf.TableError, match=f"readings of 'x' share an id and a time.*{fragment}"):
        read_records(build_repeated_readings(means, 1, is_adjacent))


def test_one_reused_id_among_many_is_refused():
    table = pl.DataFrame({"id": np.repeat([*range(9), 0], 4), "time": [*range(4)] * 10, "x": np.arange(1.0, 41)})
    with pytest.raises(jf.TableError, match=r"id '0'.*people under one id"):
        read_records(table)


def test_inspection_shows_times_ranges_sentinels_and_columns():
    table = build_study(WT=pl.when(ID == 2).then(-1).otherwise(60 + ID), LOGC=DV.log())
    result = jf.inspect(events=table)
    facts = json.loads(json.dumps(result.facts))
    assert facts["time_ranges"][0] == {"name": "readings", "first": 0.5, "last": 36}
    assert (facts["covariates"][0]["min"], facts["covariates"][0]["max"]) == (-1, 72)
    assert facts["sentinels"] == [{"name": "WT", "value": -1, "count": 1}]
    uses = {column["name"]: column["use"] for column in facts["columns"]}
    assert (uses["DV"], uses["WT"], uses["LOGC"]) == ("dv", "covariate", "excluded")
    assert "excluded as functions of the readings: 'LOGC'" in repr(result)
    dated = jf.inspect(build_frame("id time x", ("a", "2025-06-20 07:30", 1), ("a", "2025-06-21 09:00", 2)))
    assert dated.facts["time_ranges"][0]["last"] == "2025-06-21T09:00:00"
