"""Tests of file parsing: each variant loads like the reference file, or raises an error that names the cell."""

import gzip
import json
import unicodedata
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import core
from hooktrain_tables import delimited, load, parsing

REFERENCE_CSV = """\
id,price,région,sold,kind
001,1200.5,Côte d'Or,2024-01-13,rosé
002,-0.25,Rhône,2024-01-14,red
003,30,Côte d'Or,2024-01-15,red
004,4.75,Rhône,2024-01-16,rosé
"""
GERMAN_CSV = REFERENCE_CSV.replace(",", ";").replace(".", ",")
COLUMNS = {
    "id": ["001", "002", "003", "004"],
    "price": [1200.5, -0.25, 30, 4.75],
    "région": ["Côte d'Or", "Rhône"] * 2,
    "sold": [date(2024, 1, day) for day in range(13, 17)],
    "kind": ["rosé", "red", "red", "rosé"],
}
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


@pytest.fixture
def load_content(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_content(content, name="t.csv", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(name, "kind", **{"val_fraction": 0, "test_fraction": 0} | settings)

    return load_content


def to_parquet_bytes(table):
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def make_csv(*cells, delimiter=","):
    return f"x{delimiter}kind\n" + "".join(f"{cell}{delimiter}{'ab'[i % 2]}\n" for i, cell in enumerate(cells))


def assert_matches_reference(data):
    prices, days = np.array(COLUMNS["price"]), np.arange(4)
    expected = [(prices - prices.mean()) / prices.std(), [1, 0, 1, 0], [0, 1, 0, 1], (days - 1.5) / days.std()]
    np.testing.assert_allclose(data.train.inputs, np.transpose(expected), rtol=1e-6)
    assert data.train.ids.tolist() == COLUMNS["id"]
    assert [data.classes[i] for i in data.train.targets] == COLUMNS["kind"]


FILE_VARIANTS = {
    "reference": REFERENCE_CSV,
    "semicolons and decimal commas": GERMAN_CSV,
    "thousands": GERMAN_CSV.replace("1200", "1.200"),
    "quoted thousands": REFERENCE_CSV.replace("1200.5", '"1,200.5"'),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "byte-order mark": "\ufeff" + REFERENCE_CSV,
    "CRLF": REFERENCE_CSV.replace("\n", "\r\n"),
    "CR": REFERENCE_CSV.replace("\n", "\r"),
    "mixed line endings": REFERENCE_CSV.replace("red\n", "red\r\n"),
    "blank rows": "\n" + REFERENCE_CSV.replace("red\n", "red\n\n  \n,,,,\n") + "\n\n",
    "title": "Sales, by region\n\n" + REFERENCE_CSV,
    "padded title of two lines": '"Sales\n2024";;;;\n;;;;\n' + GERMAN_CSV,
    "quoted line break": REFERENCE_CSV.replace("Côte d'Or", '"Côte\r\nd\'Or"', 1),
    "letter case and spaces in names": REFERENCE_CSV.replace("id,price", " ID , Price").replace("kind", "KIND "),
    "spaces and quotes around cells": REFERENCE_CSV.replace(",", ", ").replace("30", '"30"').replace("red", '"red"'),
    "delimiter after each row": REFERENCE_CSV.replace("\n", ",\n").replace("kind,", "kind"),
    "index column of pandas": "".join(f"{i or ''},{line}\n" for i, line in enumerate(REFERENCE_CSV.splitlines())),
    "day first": REFERENCE_CSV.replace("2024-01-13", "13/01/2024").replace("2024-01-14", "14/01/2024"),
    "decomposed accents": unicodedata.normalize("NFD", REFERENCE_CSV),
    "Excel on Windows": GERMAN_CSV.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16": REFERENCE_CSV.replace(",", "\t").encode("utf-16"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_matches_reference(load_content, variant):
    assert_matches_reference(load_content(FILE_VARIANTS[variant]))


def test_gzip_parquet_and_jsonl_match_reference(load_content):
    assert_matches_reference(load_content(gzip.compress(REFERENCE_CSV.encode()), "t.csv.gz"))
    assert_matches_reference(load_content(to_parquet_bytes(pa.table(COLUMNS)), "t.parquet"))
    lines = [json.dumps(record, default=str) for record in RECORDS]
    lines[2] = json.dumps({key.upper(): value for key, value in reversed(RECORDS[2].items())}, default=str)
    assert_matches_reference(load_content("\ufeff" + "\r\n\r\n".join(lines), "t.jsonl"))


def test_path_is_not_expanded_as_glob(load_content):
    load_content(make_csv(1, 2), "t1.csv")
    assert_matches_reference(load_content(REFERENCE_CSV, "t[1].csv"))


def test_long_ids_keep_every_digit(load_content):
    ids = [2**70 + 1, 2**70 + 2]
    lines = "\n".join(json.dumps({"id": id, "x": i, "kind": "ab"[i]}) for i, id in enumerate(ids))
    assert load_content(lines, "t.jsonl").train.ids.tolist() == list(map(str, ids))
    table = pa.table({"id": [2**60 + 1, 2**60 + 2], "x": [1, 2], "kind": ["a", "b"]})
    assert load_content(to_parquet_bytes(table), "t.parquet").train.ids.tolist() == [2**60 + 1, 2**60 + 2]


INVALID_FILES = {
    "non-numeric value": (REFERENCE_CSV.replace("30", "n/a"), 'row 4, column "price": "n/a" is not a number'),
    "nan": (REFERENCE_CSV.replace("30", "nan"), 'row 4, column "price": "nan" is not a number'),
    "infinity": (REFERENCE_CSV.replace("30", "1e999"), 'row 4, column "price": "1e999" is not a finite'),
    "non-numeric value is most frequent": (make_csv(1, 2, *["none"] * 9), 'row 4, column "x": "none" is not a number'),
    "numbers start after the sample": (make_csv(*["none"] * 2500, 1, 2), 'row 2, column "x": "none" is not a number'),
    "prices": (make_csv("$1", "$2", "$1"), r'row 2, column "x": "\$1" is not a number'),
    "units": (make_csv("1 kg", "2 kg", "1 kg"), 'row 2, column "x": "1 kg" is not a number'),
    "empty number": (REFERENCE_CSV.replace("30", ""), 'row 4, column "price": the cell is empty'),
    "empty category": (REFERENCE_CSV.replace("Rhône", " ", 1), 'row 3, column "région": the cell is empty'),
    "empty label": (REFERENCE_CSV.replace("red", "", 1), 'row 3, column "kind": the cell is empty'),
    "empty id": (REFERENCE_CSV.replace("002", ""), 'row 3, column "id": the cell is empty'),
    "ambiguous separator": (
        make_csv("1.234", "2.345", delimiter=";"),
        'row 2, column "x": "1.234" is ambiguous: it may have a decimal',
    ),
    "mixed decimal separators": (
        make_csv("1.234", "2.345", '"1,5"'),
        'row 4, column "x": "1,5" is not written with a decimal',
    ),
    "ambiguous date": (
        make_csv("01/01/2024", "01/02/2024"),
        'row 3, column "x": "01/02/2024" is ambiguous: the day or the month',
    ),
    "invalid date": (REFERENCE_CSV.replace("01-15", "02-30"), 'row 4, column "sold": "2024-02-30" is not a date'),
    "ids as a feature": (make_csv(10**17, 10**17 + 1), 'row 2, column "x": .* looks like ids'),
    "unique strings as a feature": (make_csv(*(f"n{i}" for i in range(40))), 'row 2, column "x": "n0" occurs once'),
    "short row": (REFERENCE_CSV.replace("30,", ""), "row 4: .* has 4 cells, but the table has 5 columns"),
    "unclosed quote": (
        REFERENCE_CSV.replace("red", '"red', 1),
        'row 3, column "kind": .* extends to the end of the file',
    ),
    "spreadsheet row numbering": (
        '"A\ntitle"\n\n' + REFERENCE_CSV.replace("Rhône", '"Rhô\nne"', 1).replace("003,30", "\n \n003,x"),
        'row 8, column "price"',
    ),
    "duplicate column name": (REFERENCE_CSV.replace("sold", "price"), 'has 2 columns named "price"'),
    "misspelled target": (REFERENCE_CSV.replace("kind", "kinds"), 'has no column "kind".*\nDid you mean "kinds"'),
    "no rows": ("x,kind\n", "has a header, but no rows"),
    "no rows and no line ending": ("x,kind", "has a header, but no rows"),
    "empty file": ("", "is empty"),
    "binary": (bytes(range(256)), "is not text"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_csv_error_names_location(load_content, case):
    content, message = INVALID_FILES[case]
    with pytest.raises(core.UsageError, match=f"^t.csv,? {message}"):
        load_content(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"x": 1, "kind": "a"}\n\n{"x": "?", "kind": "b"}', 'row 3, column "x": "\\?" is not a number'),
        ("t.jsonl", '{"x": 1, "kind": "a"}\n{"kind": "b"}', 'row 2, column "x": the cell is empty'),
        ("t.jsonl", '{"x": [1], "kind": "a"}', 'row 1, column "x": the cell contains a JSON array'),
        ("t.jsonl", '{"x": 1, "kind": "a"}\n{"x": ', "row 2: each line must be"),
        (
            "t.parquet",
            to_parquet_bytes(pa.table({"x": [1, np.nan], "kind": ["a", "b"]})),
            'row 2, column "x": the cell is empty',
        ),
        (
            "t.parquet",
            to_parquet_bytes(pa.table({"x": [[1], [2]], "kind": ["a", "b"]})),
            'row 1, column "x": .* has the unsupported type',
        ),
        ("t.parquet", REFERENCE_CSV, "cannot be read"),
        ("t.xlsx", "PK", "is a workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_invalid_non_csv_error_names_location(load_content, name, content, message):
    with pytest.raises(core.UsageError, match=f"^{name},? {message}"):
        load_content(content, name)


@pytest.mark.parametrize(
    ("content", "settings", "mean"),
    [
        (make_csv("1.234", "2.346", delimiter=";"), {"decimal": "point"}, 1.79),
        (make_csv("1.234", "2.346", delimiter=";"), {"decimal": "comma"}, 1790),
        (make_csv("01/01/1970", "01/03/1970"), {"date_format": "%m/%d/%Y"}, 86_400),
        (make_csv(1, "N/A", 3, -999), {"missing": ["n/a", "-999"], "fill": "mean"}, 2),
        (make_csv(10**17, 3 * 10**17), {"numeric": "x"}, 2e17),
    ],
)
def test_suggested_setting_resolves_error(load_content, content, settings, mean):
    assert load_content(content, **settings).fitted["features"][0]["mean"] == pytest.approx(mean)


def test_explicit_encoding_is_used_and_validated(load_content):
    content = "x,kind\n1,a\n2,łoś\n".encode("cp1250")
    assert load_content(content, encoding="cp1250").classes == ["a", "łoś"]
    with pytest.raises(core.UsageError, match="row 3: the text is not utf-8"):
        load_content(content, encoding="utf-8")


def test_encoding_detection_prefers_utf8_to_cp1252(load_content):
    assert load_content("x,kind\n1,Åland✅\n2,µ\n").classes == ["µ", "Åland✅"]


def test_decimal_comma_setting_does_not_affect_json_numbers(load_content):
    fitted = load_content(make_csv(0, 2, delimiter=";"), decimal="comma").fitted
    data = load_content('{"x": 1.125}', "new.jsonl", decimal="comma", fitted=fitted)
    assert data.test["test"].inputs.tolist() == [[0.125]]


def test_chunking_and_spooling_do_not_change_result(load_content, monkeypatch):
    rows = [
        f"{i},{'' if i < 300 else i / 7},{'uvw'[i // 200]},{'ab'[i % 2]}\n" + " \n" * (i % 50 == 0) for i in range(600)
    ]
    content, settings = "id,x,c,kind\n" + "".join(rows), {"fill": "median", "test_fraction": 0.2}
    expected = load_content(content, **settings)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    monkeypatch.setattr(parsing, "SPOOL_BYTES", 100)
    chunked = load_content(content, **settings)
    assert chunked.fitted == expected.fitted
    for name, split in expected.splits.items():
        np.testing.assert_array_equal(chunked.splits[name].inputs, split.inputs)
        np.testing.assert_array_equal(chunked.splits[name].ids, split.ids)
    with pytest.raises(core.UsageError, match=f'row {1 + 596 + 12}, column "x"'):
        load_content(content.replace("595,85.0", "595,oops"), **settings)


def test_max_categories_is_enforced_before_end_of_file(load_content):
    content = make_csv(*(f"name{i}" for i in range(400_000))) + "a row that is never reached\n"
    with pytest.raises(core.UsageError, match='row 1002, column "x": "name1000" exceeds the limit of 1,000'):
        load_content(content)


def test_table_exceeding_max_gb_is_rejected(load_content):
    content = make_csv(*(f"c{i % 50}" for i in range(1000)))  # 1,000 rows of 50 inputs: 200,000 bytes
    assert len(load_content(content, max_gb=0.00021).train) == 1000
    with pytest.raises(core.UsageError, match=r'too large.*most categories is "x"'):
        load_content(content, max_gb=0.00019)
