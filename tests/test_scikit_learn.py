"""`Classifier` on arrays, and inside scikit-learn."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import is_classifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jumpflow as jf
from jumpflow.tables.panels import convert_labels, convert_panel

pytestmark = pytest.mark.xdist_group("test_classifier")
SETTINGS = {"steps": 100, "members": 2, "verbose": False}


def simulate_panel(seed):
    """Return 48 series of two variables, the first of which rises or falls. The labels are digits as text."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(["10", "2"], 24))
    panel = rng.normal(0, 0.3, (48, 2, 12))
    panel[:, 0] += np.where(labels == "2", 1, -1)[:, None] * np.linspace(0, 2, 12)
    return panel, labels


@pytest.fixture(scope="module")
def classifier():
    return jf.Classifier(**SETTINGS).fit(*simulate_panel(0))


def test_arrays_are_answered_in_order(classifier):
    panel, labels = simulate_panel(1)
    np.testing.assert_array_equal(classifier.predict(panel), labels)
    np.testing.assert_array_equal(classifier.classes_[classifier.predict_proba(panel).argmax(1)], labels)
    assert classifier.score(panel, labels) == 1


def test_table_is_answered_in_order_of_first_appearance(classifier):
    panel, labels = simulate_panel(1)
    result = classifier.predict(convert_panel(panel).with_columns(id=pl.format("s{}", "id")))
    assert result.rows() == [(f"s{index}", label) for index, label in enumerate(labels)]


def test_lists_match_array_after_loading(classifier, tmp_path):
    panel, _ = simulate_panel(1)
    panel[3], panel[5, :, 8:] = np.nan, np.nan
    expected = classifier.predict_proba(panel)
    classifier.save(tmp_path / "m")
    frames = [pd.DataFrame(series.T, columns=["dim0", "dim1"]) for series in panel]
    for series_list in ([*panel[:5], panel[5, :, :8], *panel[6:]], panel.tolist(), frames):
        np.testing.assert_allclose(jf.load(tmp_path / "m").predict_proba(series_list), expected, atol=1e-6)


def test_pandas_index_is_the_time():
    assert convert_panel([pd.Series([1.0, 2.0], [0.5, 7.0])])["time"].to_list() == [0.5, 7.0]


def test_model_selection_tools_accept_classifier():
    (panel, labels), estimator = simulate_panel(0), jf.Classifier(**SETTINGS)
    assert is_classifier(estimator)
    assert cross_val_score(estimator, list(panel), labels, cv=2, scoring="roc_auc", error_score="raise").min() > 0.95
    pipeline = make_pipeline(FunctionTransformer(np.negative), estimator)
    search = GridSearchCV(pipeline, {"classifier__seed": [1]}, cv=2, error_score="raise").fit(panel, labels)
    assert search.score(*simulate_panel(1)) > 0.95


@pytest.mark.parametrize(
    ("labels", "message"), [([0, 1], "each of 3 series"), ([0, 1, 0.5], "fractions"), ([0, 1, np.nan], "series 2")]
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(jf.JumpflowError, match=message):
        convert_labels(labels, 3)


def test_invalid_panels_are_rejected(classifier):
    panel, labels = simulate_panel(1)
    with pytest.raises(jf.JumpflowError, match="has 1 variables, and the model has 2"):
        classifier.predict(panel[:, 0])
    with pytest.raises(jf.JumpflowError, match="other variables"):
        classifier.predict([panel[0], panel[1].T])
    with pytest.raises(jf.JumpflowError, match="several ids"):
        classifier.predict([convert_panel(panel)])
    with pytest.raises(jf.JumpflowError, match="table of id and label"):
        jf.Classifier().fit(convert_panel(panel), labels)
