"""Files written by released versions open, and give the results that those versions gave.

Never rewrite a fixture: a change that fails one of these tests needs a migration.
"""

from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from support import build_doses, build_query, build_readings, get_forecast_values

import jumpflow as jf
from jumpflow.models import Dense, JumpFlow, Ode, Recipe

FIXTURES = Path(__file__).parent / "fixtures"
FORMAT_2, TABLE_DIRECTORY = FIXTURES / "format-2", FIXTURES / "format-2/tables"
TABLES = [TABLE_DIRECTORY / f"{kind}.csv" for kind in ("observations", "interventions", "static")]
QUERY = TABLE_DIRECTORY / "query.csv"


class Leak(eqx.Module):
    layer: Dense

    def __call__(self, z, drive):
        return 0.1 * self.layer(jnp.concatenate([z, drive.rate]))


def correct_state(z, event, predicted):
    return jnp.where(event.seen, (z + event.reading) / 2, z)


def build_custom_model(spec, rng):
    size = len(spec.variables)
    flow = Ode(Leak(Dense(size + len(spec.interventions), size, rng)))
    return JumpFlow(spec, np.zeros(size), flow, [correct_state], lambda z, drive: z)


def compute_result(name, model):
    match name.partition("-")[0]:
        case "classifier":
            return model.predict_proba(*TABLES).sort("id")
        case "effects":
            return model.whatif(*TABLES, plans={"none": None, "bolus": TABLE_DIRECTORY / "plan.csv"}, at=QUERY)
        case "mapping":
            return model.forecast(FORMAT_2 / "exports", horizon="3h")
        case "events":
            return model.forecast(events=TABLE_DIRECTORY / "events.csv", horizon=4)
    return model.forecast(*TABLES, at=QUERY)


@pytest.mark.parametrize("name", sorted(path.stem for path in FORMAT_2.glob("*.jumpflow")))
def test_format_2_file_gives_its_released_result(name, tmp_path):
    recipe = Recipe(build_custom_model) if name == "recipe" else None
    jf.load(FORMAT_2 / f"{name}.jumpflow", recipe).save(tmp_path / "upgraded")
    model = jf.load(tmp_path / "upgraded", recipe)
    actual = pl.read_csv(compute_result(name, model).write_csv().encode())
    expected = pl.read_csv(FORMAT_2 / f"{name}.csv")
    tolerance = 1e-4 * min(variable.scale for variable in model.scaler_.variables)
    for column in expected:
        if column.dtype.is_float():
            np.testing.assert_allclose(actual[column.name], column, atol=tolerance, err_msg=column.name)
        else:
            assert actual[column.name].to_list() == column.to_list()
    assert "Variables" in model.summary()


def test_format_1_file_gives_its_released_result():
    result = jf.load(FIXTURES / "format-1.jumpflow").forecast(build_readings(), build_doses((1, 2)), at=build_query(5))
    expected = [2.4235, 1.0488, 4.6586, 3.2276, 1.0932, 4.8261]
    assert get_forecast_values(result).ravel() == pytest.approx(expected, abs=1e-3)
