import csv

import polars as pl
import pytest
from studies import finish, lawful, snapshot, table_study

TABLE = {
    "columns": {"unit": "string", "rater": "integer", "value": "number", "grade": ["good", "bad"]},
    "keys": {"unit": ["café", "01"], "rater": [1, 2]},
}
GOOD = "unit,rater,value,grade\n01,2,4,bad\ncafé,1,0.1,good\n01,1,-3e-7,bad\ncafé,2,2,good\n"
STORED = [("café", 1, 0.1), ("01", 1, -3e-7), ("café", 2, 2), ("01", 2, 4)]
MEAN = {"id": "mean", "role": "primary", "from": "d", "value": "value", "unit": "unit"}
MEAN |= {"statistic": {"method": "mean"}}


@pytest.fixture
def frozen(workspace):
    workspace.freeze(table_study(workspace, TABLE, []))
    return workspace


def attach(workspace, text):
    (file := workspace.root.parent / "d.csv").write_bytes(text.encode())
    return lawful(workspace, "attach", "t", "d", file)


def stored(workspace):
    return workspace.rows("t", "d")["unit", "rater", "value"].rows()


@pytest.mark.parametrize("kind", ["csv", "json", "ndjson", "parquet"])
def test_rows_are_matched_by_key_in_any_format(frozen, tmp_path, kind):
    frame = pl.read_csv(GOOD.encode(), schema_overrides={"unit": pl.String})
    getattr(frame, f"write_{kind}")(tmp_path / f"d.{kind}")
    frozen.attach("t", "d", tmp_path / f"d.{kind}")
    assert stored(frozen) == STORED


@pytest.mark.parametrize(
    "text",
    [
        GOOD.replace(",", ";").replace(".", ","),
        GOOD.replace(",", "\t").replace("\n", "\r\n"),
        GOOD.replace("é", "e\u0301"),
        GOOD.upper(),
        "Ratings\n\n" + GOOD.replace("-3", "\u22123"),
    ],
)
def test_other_spellings_of_a_table_are_accepted(frozen, text):
    assert attach(frozen, text).exit_code == 0
    assert stored(frozen) == STORED


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("01,2,4,bad\n", "", "1 frozen rows are missing"),
        ("01,2,4", "01,1,4", "line 4: has the key"),
        ("01,2,4", "1,2,4", 'line 2: unit "1" was not frozen'),
        ("01,2,4", "01,2.5,4", "not of the type integer"),
        (",4,", ",,", "line 2: value is empty"),
        (",4,", ",NaN,", "not a finite number"),
        (",4,", ",1e999,", "not a finite number"),
        (",4,", ',"1,5",', "has a comma"),
        ("4,bad", "4,fair", 'grade "fair" was not frozen'),
        ("value", "score", 'no column "value"'),
        ("\n", ",x\n", '["x"] were not frozen'),
    ],
)
def test_a_bad_file_is_refused_whole(frozen, old, new, said):
    before = snapshot(frozen.root)
    done = attach(frozen, GOOD.replace(old, new))
    assert done.exit_code == 2
    assert "d.csv: " in done.output and said in done.output
    assert snapshot(frozen.root) == before
    assert attach(frozen, GOOD).exit_code == 0


@pytest.mark.parametrize("name", ["gone.csv", "gone.parquet", "bad.parquet", "bad.xlsx"])
def test_a_file_that_cannot_be_read_is_refused(frozen, tmp_path, name):
    if name.startswith("bad"):
        (tmp_path / name).write_text("not a table")
    done = lawful(frozen, "attach", "t", "d", tmp_path / name)
    assert (done.exit_code, name in done.output) == (2, True)


def test_a_table_is_attached_only_after_the_freeze_and_only_once(workspace):
    table_study(workspace, TABLE, [])
    assert attach(workspace, GOOD).exit_code == 3
    workspace.freeze("t")
    assert attach(workspace, GOOD).exit_code == 0
    assert attach(workspace, GOOD.replace(",4,", ",5,")).exit_code == 3
    assert stored(workspace) == STORED


def test_export_is_exact_and_never_lands_among_the_records(frozen, tmp_path):
    assert lawful(frozen, "export", "t", "d", tmp_path / "out.csv").exit_code == 3
    attach(frozen, GOOD)
    for kind in ("csv", "parquet"):
        frozen.export("t", "d", tmp_path / f"out.{kind}")
    rows = frozen.rows("t", "d")
    assert pl.read_parquet(tmp_path / "out.parquet").equals(rows)
    assert pl.read_csv(tmp_path / "out.csv", schema=rows.schema).equals(rows)
    for file in (frozen.root / "records/t/out.csv", tmp_path / "out.xlsx"):
        assert lawful(frozen, "export", "t", "d", file).exit_code == 2


def test_no_csv_holds_a_formula(workspace, tmp_path):
    units = ["=1+1", "+1", "-1", "@A1", "plain"]
    table = {"columns": {"unit": "string", "value": "number"}, "keys": {"unit": units}}
    table["labels"] = {"unit": {unit: {"kind": "x"} for unit in units}}
    table_study(workspace, table, [MEAN])
    results = finish(workspace, "t", [{"unit": unit, "value": -1} for unit in units])
    assert (results["evidence"], results["confirmatory"]) == ("provenance unverified", False)
    assert "unit.kind" in workspace.export("t", "d", tmp_path / "out.csv")["columns"]
    for file in (tmp_path / "out.csv", workspace.root / "analysis/t/mean.csv"):
        rows = list(csv.DictReader(file.read_text().splitlines()))
        assert {row["unit"] for row in rows} == {"'=1+1", "'+1", "'-1", "'@A1", "plain"}
        assert {float(row["value"]) for row in rows} == {-1}
