from functools import cache
from itertools import islice
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone
from support import NAN, build_doses, build_frame, build_readings, build_scaled_timeline

import jumpflow as jf
from jumpflow.models import CLASSIFIERS
from jumpflow.training.classification_batches import iterate_batches


def build_labelled_tables(seed=0, subject_count=60):
    """Return tables in which one class differs by its readings, one by its doses and one by its covariate."""
    rng, readings, doses, rows = np.random.default_rng(seed), [], [], []
    for index in range(subject_count):
        name, label, times = f"s{index}", ("ill", "treated", "old", "well")[index % 4], np.sort(rng.uniform(0, 8, 8))
        readings.append(build_readings(name, times, rng.normal(0, 0.1, 8) + times * (label == "ill"), [NAN, 1] * 4))
        doses.append(build_doses((rng.uniform(1, 4), 3.0 * (label == "treated")), id=name))
        rows.append((name, label, rng.normal(40 + 40 * (label == "old"), 3)))
    rows = build_frame("id label age", *rows)
    return pl.concat(readings), rows.select("id", "label"), pl.concat(doses), rows.select("id", "age")


@cache
def _fit_classifier(name):
    return jf.Classifier(model=name, steps=300, members=2, verbose=False).fit(*build_labelled_tables())


@pytest.fixture(params=CLASSIFIERS)
def classifier(request):
    return _fit_classifier(request.param)


def get_probabilities(result):
    return result.drop("id", "label").to_numpy()


def test_text_labels_are_learned_from_readings_doses_and_covariates(classifier):
    readings, labels, *other_tables = build_labelled_tables(seed=1)
    result = classifier.predict_proba(readings, *other_tables)
    assert result.columns == ["id", "label", "p_ill", "p_old", "p_treated", "p_well"]
    np.testing.assert_allclose(get_probabilities(result).sum(1), 1, atol=1e-6)
    assert len(result.join(labels, ["id", "label"])) >= 54


def test_probabilities_are_invariant_to_batch_row_order_and_time_offset(classifier):
    short_series, long_series = build_readings(), build_readings("B", np.arange(200), 1e4 + np.arange(200))
    unbatched = get_probabilities(classifier.predict_proba(short_series, build_doses((1.5, 2))))
    shifted_time = pl.col("time") + 1.7e9
    batched = classifier.predict_proba(
        pl.concat([long_series, short_series.reverse()]).with_columns(shifted_time),
        build_doses((1.5, 2)).with_columns(shifted_time),
    )
    np.testing.assert_allclose(get_probabilities(batched)[1:], unbatched, atol=1e-5)
    assert np.isfinite(get_probabilities(batched)).all()


def test_probabilities_are_finite_with_one_reading_or_none(classifier):
    result = classifier.predict_proba(build_readings()[:1], None, build_frame("id age", ("new", 80)))
    assert result["id"].to_list() == ["A", "new"]
    assert np.isfinite(get_probabilities(result)).all()


def test_save_and_load_preserve_probabilities(classifier, tmp_path):
    classifier.save(tmp_path / "m")
    assert jf.load(tmp_path / "m").predict_proba(build_readings()).equals(classifier.predict_proba(build_readings()))


@pytest.mark.parametrize(
    "estimator", [jf.Classifier(seed=3, layout=jf.Layout(missing=["?"])), jf.Forecaster(horizon="2h")]
)
def test_scikit_learn_clone_preserves_settings(estimator):
    assert clone(estimator).get_params() == estimator.get_params()
    assert clone(estimator).set_params(seed=9).seed == 9


def test_cli_fit_and_classify_match_python(cli):
    for kind, table in zip("olis", build_labelled_tables(), strict=True):
        table.write_csv(f"{kind}.csv")
    table_options = "--observations o.csv --interventions i.csv --static s.csv"
    assert cli(*f"fit {table_options} --labels l.csv --steps 4 --members 2 --out m".split())[0] == 0
    assert cli(*f"classify m {table_options} --out c.csv".split())[0] == 0
    readings, labels, *other_tables = build_labelled_tables()
    model = jf.Classifier(steps=4, members=2, verbose=False).fit(readings, labels, *other_tables)
    np.testing.assert_allclose(
        get_probabilities(pl.read_csv("c.csv")), get_probabilities(model.predict_proba(readings, *other_tables))
    )
    status, _, stderr = cli(*f"forecast m {table_options} --horizon 1 --out f.csv".split())
    assert status == 2 and "jumpflow classify" in stderr


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("A", "ill")], "two classes"),
        ([("A", "ill"), ("A", "well")], "row 2"),
        ([("a", "x"), ("b", "y")], "none of its ids"),
    ],
)
def test_invalid_labels_are_rejected(rows, message):
    with pytest.raises(jf.TableError, match=message):
        jf.Classifier().fit(build_readings(), build_frame("id label", *rows))


def test_fit_is_determined_by_seed_and_invariant_to_time_unit(classifier):
    def fit_and_predict(seed=0, factor=1):
        readings, labels, doses, static = build_labelled_tables()
        readings, doses = (table.with_columns(pl.col("time") * factor) for table in (readings, doses))
        model = clone(classifier).set_params(steps=4, seed=seed).fit(readings, labels, doses, static)
        return get_probabilities(model.predict_proba(readings, doses, static))

    first = fit_and_predict()
    np.testing.assert_array_equal(first, fit_and_predict())
    assert not np.array_equal(first, fit_and_predict(seed=1))
    np.testing.assert_allclose(first, fit_and_predict(factor=6000), atol=1e-3)


def test_boolean_labels_are_scored_correctly():
    readings, labels, *other_tables = build_labelled_tables()
    labels = labels.with_columns(pl.col("label") == "ill")
    model = jf.Classifier(steps=60, members=2, verbose=False).fit(readings, labels, *other_tables)
    expected = len(model.predict(readings, *other_tables).join(labels, ["id", "label"])) / len(labels)
    assert jf.evaluate(readings, *other_tables, labels=labels, models=model).scores["accuracy"][0] == expected > 0.9


def test_continuous_labels_are_rejected():
    readings, labels, *_ = build_labelled_tables(subject_count=40)
    with pytest.raises(jf.TableError, match="not a whole number"):
        jf.Classifier().fit(readings, labels.with_columns(label=np.linspace(0.5, 9, 40)))


@pytest.mark.parametrize("change", [{"CENS": [0, 1, 0, 0]}, {"EVID": [0, 0, 3, 0]}], ids=["censoring", "reset"])
def test_censoring_and_resets_change_probabilities(classifier, change):
    events = pl.DataFrame({"ID": 1, "TIME": [0, 1, 2, 3], "DV": [3, 1, None, 2], "DVID": "x", "EVID": [0, 0, 2, 0]})
    changed = events.with_columns(pl.Series(name, values) for name, values in change.items())
    baseline, modified = (
        np.log(get_probabilities(classifier.predict_proba(events=table))) for table in (events, changed)
    )
    assert np.abs(baseline - modified).max() > 1e-3


def test_batches_hold_every_event_of_long_series():
    readings = pl.concat([build_readings(str(index), range(9000 if index == 0 else 20), 1.0) for index in range(40)])
    timeline, masks = build_scaled_timeline(readings), np.arange(40) % 2 == np.arange(2)[:, None]
    model, rng = SimpleNamespace(head_input_size=1), np.random.default_rng(0)
    batches = islice(iterate_batches(timeline, np.zeros(40), masks, model, rng, augment=False), 40)
    counts = [batch.events.seen.sum((2, 3)) for batch in batches]
    assert {count.shape[1]: count.max() for count in counts} == {32: 20, 4: 9000}
