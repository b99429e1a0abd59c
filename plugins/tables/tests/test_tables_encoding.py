"""Tests of splits, targets, and the encoding that is fitted in training and reused in prediction and export."""

import csv
import json
from datetime import UTC, datetime, timedelta

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import datasets, linear_model, metrics, preprocessing

import core
from core.models import mlp
from hooktrain_tables import load

TRAIN_ONLY = {"val_fraction": 0, "test_fraction": 0}


@pytest.fixture
def write_table(tmp_path):
    def write_csv(name="t.csv", /, **columns):
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return tmp_path / name

    return write_csv


def round_trip_fitted(data):
    return json.loads(json.dumps(data.fitted, allow_nan=False))


def test_splits_are_stratified_disjoint_and_seeded(write_table):
    path = write_table(x=range(201), y=["a"] * 160 + ["b"] * 40 + ["rare"])
    data = load(path, "y", val_fraction=0.1, test_fraction=0.25)
    counts = {name: np.bincount(split.targets, minlength=3).tolist() for name, split in data.splits.items()}
    assert counts == {"train": [104, 26, 1], "val": [16, 4, 0], "test": [40, 10, 0]}
    assert sorted(np.concatenate([split.ids for split in data.splits.values()])) == list(range(201))
    ids = data.test["test"].ids.tolist()
    assert load(path, "y", test_fraction=0.25).test["test"].ids.tolist() == ids
    assert load(path, "y", test_fraction=0.25, split_seed=1).test["test"].ids.tolist() != ids


def test_regression_target_is_stratified_and_unscaled(write_table):
    test = load(write_table(x=range(100), y=np.arange(100) + 1000.5), "y").test["test"]
    np.testing.assert_array_equal(test.targets, test.ids + 1000.5)
    assert np.bincount(test.ids // 10).tolist() == [2] * 10


def test_encoding_is_fitted_on_training_rows_only(write_table):
    # Near 1e9, float32 lacks the precision to distinguish the values.
    x, names = 1e9 + np.random.default_rng(0).normal(size=60), np.array([f"n{i // 2}" for i in range(60)])
    data = load(write_table(x=x, name=names, y=["a", "b"] * 30), "y", test_fraction=0.5)
    train = data.train.ids
    scaler = preprocessing.StandardScaler().fit(x[train, None])
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(names[train, None])
    assert len(one_hot.categories_[0]) < 30
    for split in data.splits.values():
        expected = np.hstack([scaler.transform(x[split.ids, None]), one_hot.transform(names[split.ids, None])])
        np.testing.assert_allclose(split.inputs, expected, atol=1e-5)


def test_val_path_replaces_val_fraction(write_table):
    val_path = write_table("val.csv", y=["b"], x=[5])
    data = load(write_table(x=[0, 2], y=["a", "b"]), "y", val_path=val_path, test_fraction=0)
    assert len(data.train) == 2 and not data.test
    assert (data.val["val"].inputs.tolist(), data.val["val"].targets.tolist()) == ([[4]], [1])


def test_use_drop_and_categorical_select_columns_and_types(write_table):
    path = write_table(ID=[7, 8], a=[1, 3], b=[5, 6], c=["?", 1], y=["p", "q"])
    assert load(path, "y", use=["A"], **TRAIN_ONLY).train.inputs.tolist() == [[-1], [1]]
    data = load(path, "y", drop="c", categorical="b", **TRAIN_ONLY)
    assert (data.train.inputs.tolist(), data.train.ids.tolist()) == ([[-1, 1, 0], [1, 0, 1]], ["7", "8"])
    with pytest.raises(core.UsageError, match=r'no column "d", which data\.drop requires'):
        load(path, "y", drop="d")


@pytest.mark.parametrize(
    ("y", "settings", "classes"),
    [
        ([3, 10, 7] * 4, {}, [3, 7, 10]),
        (["1.0", "0.0"] * 3, {}, [0, 1]),
        (["01", "10"] * 3, {}, ["01", "10"]),
        (["True", "False", "TRUE", "True"], {}, ["False", "True"]),
        (["A", "a"] * 2, {"categorical": "y"}, ["A", "a"]),
        ([1, 2, "other"], {"kind": "classification"}, ["1", "2", "other"]),
        (list(range(30)) * 3, {"kind": "classification"}, list(range(30))),
        (list(range(30)) * 3, {}, None),
        ([120, 95, 310, 47], {}, None),
        ([0.5, 1.5] * 3, {}, None),
        ([3, 10, 7] * 4, {"kind": "regression"}, None),
        ([3, 10, 7] * 4, {"loss": {"name": "huber"}}, None),
    ],
)
def test_kind_is_inferred_from_target_unless_set(write_table, y, settings, classes):
    data = load(write_table(x=range(len(y)), y=y), "y", **settings, **TRAIN_ONLY)
    assert (data.classes, data.regression) == (classes, classes is None)


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        ([1.5, 2.5, "n/a"], {}, 'row 4, column "y": "n/a" is not a number'),
        ([1.5, 2.5, 1e39], {}, 'row 4, column "y": 1e.39 is beyond the range of float32'),
        (["a", "b"], {"kind": "regression"}, 'row 2, column "y": "a" is not a number'),
        (["a", "b", ""], {"fill": 0}, "data.fill does not apply to the target"),
        (["a", "A"], {}, "every row has the same value"),
        (["a", "b"], {}, "2 rows are too few"),
    ],
)
def test_invalid_target_is_rejected(write_table, y, settings, message):
    with pytest.raises(core.UsageError, match=message):
        load(write_table(x=range(len(y)), y=y), "y", **settings)


@pytest.mark.parametrize(("fill", "expected_value"), [("mean", 4), ("median", 2), (0, 0)])
def test_fill_imputes_empty_cells(write_table, fill, expected_value):
    path = write_table(x=[1, 2, 9, "", 1000], c=["u", "", "u", "u", "v"], y=["a", "b", "a", "b", ""])
    inputs = load(path, "y", fill=fill, skip_unlabelled=True, **TRAIN_ONLY).train.inputs
    np.testing.assert_allclose(inputs[:, 0], (np.array([1, 2, 9, expected_value]) - 4) / np.std([1, 2, 9]), rtol=1e-6)
    assert inputs[:, 1:].tolist() == [[0, 1], [1, 0], [0, 1], [0, 1]]


def test_near_duplicate_categories_are_reported(write_table, capsys):
    load(write_table(c=["Red", "red", "red", "blue"], y=["no", "yes", "yes.", "no"]), "y", **TRAIN_ONLY)
    output = capsys.readouterr().out
    assert (
        '"Red" and "red" are merged into one category' in output
        and '"yes" and "yes." are separate categories' in output
    )


class TestStoredEncoding:
    @pytest.fixture
    def fitted(self, write_table):
        path = write_table(id=["a", "b"], x=[0, 2], constant=[5, 5], c=["u", "v"], y=[3, 7])
        return round_trip_fitted(load(path, "y", test_path=path, val_fraction=0))

    def test_accepts_reordered_columns_without_target(self, write_table, fitted, capsys):
        path = write_table("new.csv", C=["V", "w"], comment=["", "?"], constant=[5, 900], x=[4, 1], id=["001", "002"])
        data = load(path, "y", fitted=fitted)
        assert list(data.splits) == ["test"] and data.classes == [3, 7]
        test = data.test["test"]
        assert (test.inputs.tolist(), test.targets) == ([[3, 0, 0, 1], [0, 0, 0, 0]], None)
        assert test.ids.tolist() == ["001", "002"]
        assert 'row 3, column "c": no training row has "w"' in capsys.readouterr().out.replace('"C"', '"c"')

    def test_empty_target_column_gives_no_targets(self, write_table, fitted):
        assert (
            load(write_table("new.csv", x=[1], constant=[5], c=["u"], y=[""]), "y", fitted=fitted).test["test"].targets
            is None
        )

    def test_unknown_label_is_rejected_unless_target_is_dropped(self, write_table, fitted):
        path = write_table("new.csv", x=[1, 1], constant=[5, 5], c=["u", "u"], y=[7, 5])
        with pytest.raises(core.UsageError, match='row 3, column "y": "5" is not among the classes'):
            load(path, "y", fitted=fitted)
        assert load(path, "y", fitted=fitted, drop="y").test["test"].targets is None

    def test_fill_can_be_set_at_prediction_time(self, write_table, fitted):
        path = write_table("new.csv", x=[""], constant=[5], c=[""])
        with pytest.raises(core.UsageError, match='row 2, column "x": the cell is empty'):
            load(path, "y", fitted=fitted)
        assert load(path, "y", fitted=fitted, fill=3).test["test"].inputs.tolist() == [[2, 0, 0, 0]]

    def test_error_names_missing_column(self, write_table, fitted):
        with pytest.raises(core.UsageError, match='no column "c", which the model requires'):
            load(write_table("new.csv", x=[1], constant=[5]), "y", fitted=fitted)

    def test_changed_test_path_is_rejected(self, tmp_path, fitted):
        with pytest.raises(core.UsageError, match=r"set data\.path to it"):
            load(tmp_path / "t.csv", "y", fitted=fitted, test_path="new.csv")


def test_date_is_encoded_as_timestamp_and_weekly_phase(write_table):
    days = [datetime(2024, 1, 1) + timedelta(i) for i in range(15)]
    inputs = load(write_table(day=[day.date() for day in days], y=range(15)), "y", **TRAIN_ONLY).train.inputs
    np.testing.assert_allclose(inputs[:, 0], preprocessing.scale(np.arange(15.0)), atol=1e-6)
    np.testing.assert_allclose(inputs[7:, 1:], inputs[:-7, 1:], atol=1e-6)
    assert len(np.unique(inputs[:7, 1:].round(3), axis=0)) == 7


def test_exported_encoder_matches_loader_on_raw_columns(write_table, tmp_path):
    rng = np.random.default_rng(0)
    datetimes = [datetime.fromtimestamp(t, UTC) for t in rng.integers(-2e9, 5e9, 34).tolist()]
    dates = ["", "2024-02-29", "2000-03-01T01:02", "1999-12-31 23:59:59.25-03:30", "2024-01-01T00:00:00Z"]
    columns = {
        "mg/l": [np.nan, *(1e9 + rng.normal(size=39))],
        "Région": ["", " ÉTÉ ", "e\u0301te\u0301", "a\u00a0 b", "a b"] * 8,
        "when": [*dates, "2024-06-01T10:00+02:00", *(value.isoformat() for value in datetimes)],
        "constant": [1.0] * 40,
    }
    data = load(write_table(**columns, y=[0, 1] * 20), "y", fill="median", missing="nan", **TRAIN_ONLY)
    raw = {name: tf.constant(values, data.encoder.input[name].dtype) for name, values in columns.items()}
    archive = keras.export.ExportArchive()
    archive.track(data.encoder)
    specs = {name: tf.TensorSpec([None], values.dtype, f"x{i}") for i, (name, values) in enumerate(raw.items())}
    archive.add_endpoint("output", data.encoder, [specs])
    archive.write_out(str(tmp_path / "saved"), verbose=False)
    saved = tf.saved_model.load(str(tmp_path / "saved"))
    assert data.train.inputs.shape == (40, 1 + 3 + 7 + 1)
    np.testing.assert_allclose(saved.output(raw), data.train.inputs, atol=1e-7)
    with pytest.raises(tf.errors.InvalidArgumentError, match="when"):
        saved.output(raw | {"when": tf.constant(["01/02/2024"] * 40)})


def test_encoder_rejects_empty_cell_without_fill(write_table):
    encoder = load(write_table(x=[1, 2], c=["u", "v"], y=[0, 1]), "y", **TRAIN_ONLY).encoder
    for x, c, name in [(np.nan, "u", '"x"'), (1.0, " ", '"c"')]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=name):
            encoder({"x": tf.constant([x], tf.float64), "c": tf.constant([c])})


@pytest.mark.parametrize("name", ["wine", "breast_cancer", "diabetes"])
def test_default_model_scores_within_three_points_of_linear_baseline(write_table, tmp_path, name):
    source = getattr(datasets, f"load_{name}")()
    data = load(write_table(**dict(zip(source.feature_names, source.data.T, strict=True)), y=source.target), "y")
    assert data.regression == (name == "diabetes")
    train, test = data.train.ids, data.test["test"].ids
    x, y = preprocessing.StandardScaler().fit(source.data[train]).transform(source.data), source.target
    linear = linear_model.LinearRegression() if data.regression else linear_model.LogisticRegression()
    baseline_score = linear.fit(x[train], y[train]).score(x[test], y[test])

    keras.utils.set_random_seed(0)
    model = mlp(data)
    core.Trainer(core.Supervised(model), data, run_dir=tmp_path / "run", quiet=True).fit()
    outputs = model(data.test["test"].inputs).numpy()
    if data.regression:
        score = metrics.r2_score(y[test], outputs)
    else:
        score = metrics.accuracy_score(y[test], np.take(data.classes, outputs.argmax(1)))
    print(f"{name}: {score:.4f}, against {baseline_score:.4f} for the linear model")
    assert score >= baseline_score - 0.03
