"""Builds a `core.Data` from files, either for training or for scoring with a run's stored encoding."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import core
from hooktrain_tables.columns import Mask, get_column_key
from hooktrain_tables.features import Feature, NumericFeature, deserialize_feature
from hooktrain_tables.fitting import encode_inputs, fit_features, generate_category_notes, generate_spelling_notes
from hooktrain_tables.formats import open_table
from hooktrain_tables.messages import format_list
from hooktrain_tables.parsing import ParsedTable
from hooktrain_tables.schema import Schema, infer_schema, sample_columns
from hooktrain_tables.settings import Settings
from hooktrain_tables.splitting import split_stratified
from hooktrain_tables.targets import Target, TargetArray

FORMAT_VERSION = 1


def load_for_training(settings: Settings) -> core.Data:
    """Split the file at `settings.path`, fit the encoding on its training rows, and encode every split.

    Returns:
        The splits, with the encoding as JSON in `fitted` and as a Keras model in `encoder`.

    Raises:
        UsageError: A file is invalid or does not match `settings`.
    """
    expected_names = [settings.target, settings.id or "id", *settings.use, *settings.drop]
    reader = open_table(settings.path, settings.encoding, expected_names)
    schema = infer_schema(reader, settings)
    with ParsedTable(reader, schema, settings) as table:
        target = Target.fit(table, settings)
        targets = target.encode(table)
        assert targets is not None
        split_masks = split_stratified(targets, settings.split_fractions, settings.split_seed)
        features = fit_features(table, split_masks["train"], settings)
        id_suffix = f', with ids in "{schema.id_name}"' if schema.id_name else ""
        _print_line("Table", f"{reader.path}: {table.row_count:,} rows{id_suffix}")
        _print_line("Target", target.format_summary(settings))
        _print_features(features)
        if target.is_text:
            _print_notes(generate_spelling_notes(target.to_feature(), table.vocabularies[target.name].values))
        splits = _build_splits(table, features, targets, split_masks)
    for name, path in settings.split_paths.items():
        splits[name] = _load_split(path, settings, features, target, schema.id_name, require_target=True)
    fitted = {
        "format": FORMAT_VERSION,
        "features": [asdict(feature) for feature in features],
        "target": asdict(target),
        "id": schema.id_name,
        "held_path": {name: str(path) for name, path in settings.split_paths.items()},
    }
    return _build_data(splits, features, target, fitted)


def load_for_scoring(settings: Settings, fitted: Mapping[str, Any]) -> core.Data:
    """Encode the file at `settings.path` with a stored encoding.

    Args:
        settings: The `data.*` settings.
        fitted: The `fitted` attribute of a result of `load_for_training`.

    Returns:
        Data with one split, "test", that contains every row.

    Raises:
        UsageError: `fitted` has an unsupported format, `val_path` or `test_path` differs from the run's, or the file
            is invalid.
    """
    if fitted.get("format") != FORMAT_VERSION:
        raise core.UsageError(
            "The run's data was not loaded by this version of data=table, so its encoding is unknown."
        )
    for name, path in settings.split_paths.items():  # the run's config still contains the paths used in training
        if str(path) != fitted["held_path"].get(name):
            raise core.UsageError(f"data.{name}_path applies only to training. To score {path}, set data.path to it.")
    features = [deserialize_feature(fields).apply_fill(settings.fill) for fields in fitted["features"]]
    target = Target(**fitted["target"])
    split = _load_split(settings.path, settings, features, target, settings.id or fitted["id"], require_target=False)
    return _build_data({"test": split}, features, target, fitted)


def _load_split(
    path: Path,
    settings: Settings,
    features: Sequence[Feature],
    target: Target,
    id_name: str | None,
    *,
    require_target: bool,
) -> core.Split:
    """Load an entire file as one split, with the already fitted `features` and `target`."""
    reader = open_table(path, settings.encoding, [settings.target, *(feature.name for feature in features)])
    feature_types = {reader.require_column(feature.name, "the model"): feature.column_type for feature in features}
    if require_target:
        target_name: str | None = reader.require_column(settings.target, "data.target")
    else:
        is_dropped = get_column_key(settings.target) in map(get_column_key, settings.drop)
        target_name = None if is_dropped else reader.find_column(settings.target)
    samples = sample_columns(reader, [*feature_types, *filter(None, [target_name])], settings.missing)
    if target_name and not samples[target_name]:
        if require_target:
            raise core.UsageError(f'{path}, column "{target_name}": every row is empty.')
        target_name = None
    schema = Schema(
        feature_types=feature_types,
        target_name=target_name,
        target_type="category" if target.is_text else "number",
        id_name=id_name and reader.find_column(id_name),
        samples=samples,
    )
    with ParsedTable(reader, schema, settings, sum(feature.width for feature in features)) as table:
        targets = target.encode(table)
        target_suffix = "" if target_name else f', without "{settings.target}": predicted, but not scored'
        _print_line("Table", f"{path}: {table.row_count:,} rows{target_suffix}")
        if id_name and not schema.id_name:
            _print_notes([f'{path} has no column "{id_name}". Its ids are zero-based row indices.'])
        return _build_splits(table, features, targets, {"all": np.ones(table.row_count, bool)})["all"]


def _build_splits(
    table: ParsedTable, features: Sequence[Feature], targets: TargetArray | None, split_masks: Mapping[str, Mask]
) -> dict[str, core.Split]:
    inputs = encode_inputs(table, features, split_masks)
    _print_notes(table.reader.notes)
    if table.skipped_row_count:
        _print_notes([f"Skipped {table.skipped_row_count:,} rows of {table.reader.path} whose target is empty."])
    _print_notes(generate_category_notes(table, features))
    return {
        name: core.Split(inputs[name], None if targets is None else targets[mask], ids=table.ids[mask])
        for name, mask in split_masks.items()
    }


def _build_data(
    splits: Mapping[str, core.Split], features: Sequence[Feature], target: Target, fitted: Mapping[str, Any]
) -> core.Data:
    from hooktrain_tables.encoder import build_encoder  # imports TensorFlow, so it is deferred until the file is valid

    return core.Data(
        splits.get("train"),
        splits.get("val"),
        splits.get("test"),
        classes=target.classes,
        regression=target.classes is None,
        fitted=fitted,
        encoder=build_encoder(features),
    )


def _print_features(features: Sequence[Feature]) -> None:
    for label, column_type in (("Numbers", "number"), ("Dates", "date"), ("Text", "category")):
        descriptions = [
            f"{feature.name} ({feature.width:,} categories)" if column_type == "category" else feature.name
            for feature in features
            if feature.column_type == column_type
        ]
        if descriptions:
            _print_line(label, format_list(descriptions, 8))
    constant_names = [
        feature.name for feature in features if isinstance(feature, NumericFeature) and not feature.factor
    ]
    if constant_names:
        _print_notes([f"Constant in the training rows, and therefore ignored: {format_list(constant_names)}."])


def _print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        _print_line("Note", note)


def _print_line(label: str, text: str) -> None:
    core.say(core.plain("") + core.plain(f"{label:<8} ", "bold") + core.plain(text))
