import subprocess
import sys

import polars as pl
import pytest
from support import assert_same_forecast, build_query, build_readings, build_training_tables, fit_small_forecaster

import jumpflow as jf


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from Python 3.15")
def test_help_does_not_import_numerical_libraries():
    code = "import sys, jumpflow.cli as c; c.app(['fit', '--help'], standalone_mode=False); print(*sys.modules)"
    output_words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "--observations" in output_words
    assert not {"jax", "polars", "numpy", "matplotlib"} & set(output_words)


@pytest.mark.xdist_group("imode")
def test_fit_and_forecast_match_python(cli):
    readings, doses, static = build_training_tables()
    readings.write_csv("o.csv.gz", compression="gzip")
    doses.write_parquet("i.parquet")
    static.write_csv("s.csv")
    build_query(3, 20, id="s3").write_csv("q.csv")
    table_options = "--observations o.csv.gz --interventions i.parquet --static s.csv"
    fit_options = "--model imode --horizon 4 --objective filter --steps 10"
    status, stdout, stderr = cli(*f"fit {table_options} {fit_options} --out m".split())
    assert (status, stdout) == (0, "")
    assert "24 series" in stderr
    model = fit_small_forecaster(model="imode")
    for name, read_table in (("f.csv", pl.read_csv), ("f.parquet", pl.read_parquet)):
        assert cli(*f"forecast m {table_options} --at q.csv --out {name}".split())[0] == 0
        assert read_table(name).columns == ["id", "time", "variable", "point", "lower", "upper", "status"]
        assert_same_forecast(read_table(name), model.forecast(readings, doses, static, at=build_query(3, 20, id="s3")))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit --observations bad.csv --out old", "bad.csv, row 2, column 'x'"),
        ("fit --observations absent.csv --out old", "absent.csv"),
        ("fit --out old", "no readings"),
        ("fit --observations o.csv --out nowhere/m", "does not exist"),
        ("fit --observations o.csv --out o.csv", "one of the inputs"),
        ("fit --observations o.csv --model arima --out old", "imode"),
        ("fit --observations o.csv --horizon 2h --out old", "--time-unit"),
        ("fit --observations o.csv --objective best --out old", "rollout"),
        ("fit --observations o.csv --steps 0 --out old", "--steps"),
        ("forecast m --observations o.csv --out old", "--at"),
        ("forecast m --observations o.csv --horizon -1 --out old", "positive"),
        ("forecast m --observations o.csv --horizon 1 --level 90 --out old", "0.9"),
        ("forecast o.csv --observations o.csv --horizon 1 --out old", "not a jumpflow model"),
    ],
)
def test_input_errors_exit_2_with_one_message_and_change_no_file(cli, default, tmp_path, command, message):
    default.save("m")
    build_readings().write_csv("o.csv")
    (tmp_path / "bad.csv").write_text("id,time,x\na,0,oops\n")
    (tmp_path / "old").write_text("existing contents")
    files_before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, stderr = cli(*command.split())
    assert (status, stderr.count("\n")) == (2, 1)
    assert message in stderr
    assert files_before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_demo_recovers_true_effect(demo_directory):
    forecast, truth = pl.read_csv(demo_directory / "forecast.csv"), pl.read_csv(demo_directory / "test/truth.csv")
    sign = forecast["id"].str.ends_with("-raise") * 2.0 - 1
    assert (sign * forecast["point"]).mean() == pytest.approx((sign * truth["value"]).mean(), rel=0.1)
    assert 0.85 < truth["value"].is_between(forecast["lower"], forecast["upper"]).mean() < 0.95
    assert (demo_directory / "forecast.png").read_bytes().startswith(b"\x89PNG")


def test_errors_name_the_parameter_of_the_interface_in_use(cli):
    build_readings().write_csv("o.csv")
    assert "--time-unit fortnight is not" in cli("fit", "--observations=o.csv", "--time-unit=fortnight", "--out=m")[2]
    with pytest.raises(jf.JumpflowError, match=r"^time_unit='fortnight' is not"):
        jf.Forecaster(time_unit="fortnight").fit("o.csv")
