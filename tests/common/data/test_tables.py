import datetime
import os
import threading
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet
import pytest

from trisafed.common.data.examples import hold_out
from trisafed.common.data.schema import Column, Schema, agree
from trisafed.common.data.sources import open_source, read_inputs
from trisafed.common.errors import TrisaFedError


def schema_of(kind="number", scale=1000, centre=0):
    column = Column(name="x", kind=kind, centre=centre, scale=scale)
    return Schema(kind="table", classes=["a", "b"], columns=[column])


SCHEMA = schema_of()
DATES = schema_of("date", scale=100, centre=19723)  # 1 January 2024


@pytest.fixture
def table(tmp_path):
    def write(text, name="t.csv"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        os.utime(path, (0, 0))
        return open_source(str(path), label="y")

    return write


def values(source, schema=SCHEMA):
    return pytest.approx((source.load(schema).inputs[:, 0] * schema.columns[0].scale).tolist())


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1234.5,a\n-2,b\n",
        "x,y\n1234.5,a\n-2,b",
        "\ufeff Y ,X\r\n A , 1234.5\r\n\r\n,\r\n  \r\nb,-2\r\n",
        "x\ty\r1.2345e3\ta\r-2\tb\r",
        "sep=;\nx;y\n1.234,5;a\n−2;b\n",
        "x;y;\n1\u00a0234,5 €;a;\n-2 €;b;\n",
        'Report, 2024\n\nx,y\n"$1,234.50",a\n($2),b\nExported on Monday\n',
        ",x,y\n0,1234.5,a\n1,7,NA\n2,-2,b\n",
        'x, "y"\n1234.5, "a",\n-2, "b",\n',
        "x,y\n1234.5,a\nx,y\n# second batch\n-2,b\n",
        'x,y,note\n1234.5,a,"two\nlines"\n-2,b,5" pipe\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(table, text):
    source = table(text)
    assert values(source) == [1234.5, -2]
    assert source.load(SCHEMA).targets.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\n1.234,a\n", [1.234]),
        ("x;z;y\n1.234;0,5;a\n", [1234]),
        ("x;z;y\n1.234;0.5;a\n", [1.234]),
        ('x,z,y\n"1,234",0.5,a\n', [1234]),
        ("x,y\n12%,a\nN/A,a\n-,a\n,a\nTRUE,a\n", [0.12, 0, 0, 0, 1]),
    ],
)
def test_numbers_are_read_in_their_context(table, text, expected):
    assert values(table(text)) == expected


@pytest.mark.parametrize(
    "day", ["2024-01-31T08:00:00Z", "31/01/2024", "1/31/24 8:00", "31-Jan-24", "January 31, 2024"]
)
def test_dates(table, day):
    source = table(f"x;y\n{day};a\n")
    assert (source.summary().columns[0].kind, values(source, DATES)) == ("date", [30])


@pytest.mark.parametrize(
    ("text", "schema", "message"),
    [
        ("x;y\n1.234;a\n", SCHEMA, "row 2, column 'x': '1.234' may have decimals or thousands"),
        ('x,y\n"1,234",a\n', SCHEMA, "row 2, column 'x': '1,234' may have decimals"),
        ("x;y\n1,5;a\n2,5;a\n3.5;a\n", SCHEMA, "row 4, column 'x': '3.5' has another decimal"),
        ("Title\nx,y\n1,a\n\n<5,a\n", SCHEMA, "row 5, column 'x': '<5' is not a number"),
        ("x,y\n$1,a\n€1,a\n", SCHEMA, "row 3, column 'x': '€1' is not in \\$"),
        ("x,y\ninf,a\n", SCHEMA, "row 2, column 'x': 'inf' is too large"),
        ("x,y\n01/02/2024,a\n", DATES, "row 2, column 'x': '01/02/2024' may have its day or"),
        ("x,y\n2024-02-31,a\n", DATES, "row 2, column 'x': '2024-02-31' is not a date"),
        ("x,y\n1,a\n1,5,a\n", SCHEMA, "row 3: 3 cells, but the header has 2"),
        ('x,y\n1,a\n2,"b\n3,a\n', SCHEMA, "row 3: a quote is opened and never closed"),
        ("x,y\n1,a\n2,emu\n", SCHEMA, "row 3, column 'y': the class 'emu' is not one"),
        ("who,x,y\nAl,1,a\nTotal,1,a\n", SCHEMA, "row 3: remove this row of totals"),
        ("xx,y\n1,a\n", SCHEMA, "has no column 'x'; the model needs each.*: xx, y"),
        ("x,y\n12%,a\n15,a\n", SCHEMA, "row 3, column 'x': '15' lacks the % of other rows"),
        ("x,y\n31.01.66,a\n", DATES, "row 2, column 'x': '31.01.66' may be in this century or"),
        ("x,y\n1,a\n2,a\n", schema_of("flag"), "row 3, column 'x': '2' is neither yes nor no"),
        ("id,x,y\n#1,1,a\n#2,1,5,a\n", SCHEMA, "row 3: 4 cells, but the header has 3"),
        ("x,X,y\n1,1,a\n", SCHEMA, "has two columns named 'X'"),
        (b"x,y\n1,a\n1,\xe9\n", SCHEMA, "row 3: not UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_located(table, text, schema, message):
    with pytest.raises(TrisaFedError, match=f"t.csv,? {message}"):
        table(text).load(schema)


def test_added_rows_count_once_their_line_is_complete(table, tmp_path):
    source = table("")
    assert len(source.load(SCHEMA)) == len(source.load(None)) == 0
    with (tmp_path / "t.csv").open("ab", buffering=0) as file:
        for added, expected in [(b"y,", []), (b"x\na,1\nb,2", [1]), (b"5\n\xc3", [1, 25])]:
            file.write(added)
            examples = source.load(SCHEMA)
            assert (examples.inputs.flatten() * 1000).tolist() == pytest.approx(expected)
            assert source.load(SCHEMA) is examples


def test_a_line_being_written_at_the_first_look_is_not_misread(tmp_path):
    with (tmp_path / "t.csv").open("wb", buffering=0) as file:
        file.write(b"y,x\na,1\nb,2")
        source = open_source(file.name, label="y")
        threading.Timer(0.3, file.write, [b"5\n"]).start()
        assert values(source) == [1]
    assert values(source) == [1, 25]


def test_a_folder_grows_by_files_and_its_rows_keep_their_side(table, tmp_path):
    source = open_source(str(tmp_path), label="y")
    assert source.summary().is_empty
    table("x,y\n" + "".join(f"{i},a\n" for i in range(20)), "march.CSV")
    held = hold_out(source.load(SCHEMA), 0.3)[1].inputs.tolist()
    pyarrow.parquet.write_table(pa.table({"Y": ["b"], "X": [500.0]}), tmp_path / "april.parquet")
    table(b"PAR1 half", "may.parquet")
    table("junk", "._march.csv")
    assert values(source) == [*range(20), 500]
    restarted = open_source(str(tmp_path), label="y").load(SCHEMA)
    march = [row for row in hold_out(restarted, 0.3)[1].inputs.tolist() if row != [0]]
    assert march == held


def test_parquet_types(tmp_path):
    columns = {"d": [datetime.date(2024, 1, 31)], "f": [True], "n": [3], "y": [2.0]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    source = open_source(str(tmp_path / "t.parquet"), label="y")
    assert [column.kind for column in source.summary().columns] == ["date", "flag", "number"]
    assert source.load(None).targets.tolist() == [2]


def test_two_sites_encode_the_same_row_alike(table, tmp_path):
    rows = "".join(f"{i},Person {i},{30 + i},Oslo,no,cat\n" for i in range(40))
    north = table(f"patient_id,name,age,home_town,smoker,y\n{rows}", "north.csv")
    south = table("Y;Smoker;Home Town;AGE;Name\nDog;FALSE;OSLO;32;Kim\n", "south.csv")
    assert "Kim" not in south.summary().model_dump_json()
    schema = agree({"north": north.summary(), "south": south.summary()})
    assert [column.name for column in schema.columns] == ["age", "home_town", "smoker"]
    expected = [-1, 1, *[0] * 16, -1]
    assert north.load(schema)[2][0].tolist() == south.load(schema)[0][0].tolist() == expected
    assert south.load(schema).targets.tolist() == [1]
    table("smoker,age,home_town\nno,32,Oslo\nyes,,Rome\n", "new.csv")
    first, second = read_inputs(tmp_path / "new.csv", schema)[0].tolist()
    assert (first, second[:2], sum(second[2:])) == (expected, [0, 0], 2)


def test_sites_without_rows_still_get_a_usable_scaling(table):
    schema = agree({"north": table("x,town,y\n").summary()}, classes=["a", "b"])
    inputs = table("x,town,y\n52000,Oslo,a\n").load(schema).inputs[0]
    assert (inputs[0], inputs[1:].sum()) == (pytest.approx(2.888, abs=1e-3), 1)


def test_a_test_table_that_arrives_later_is_not_trained_on(table, tmp_path):
    source = open_source(str(tmp_path), label="y")
    table("x,y\n1,a\n", "train.csv")
    table("x,y\n2,a\n", "Test.csv")
    assert values(source) == [1]
    assert values(open_source(str(tmp_path), label="y", split="test")) == [2]


@pytest.mark.parametrize(
    ("labels", "classes", "targets"),
    [
        ("Yes - no Y", ["no", "Y"], [1, 0, 1]),
        ("1 . 0 1", ["0", "1"], [1, 0, 1]),
        ("Y - - Y", ["-", "Y"], [1, 0, 0, 1]),
        ("+ - - +", ["+", "-"], [0, 1, 1, 0]),
    ],
)
def test_a_dash_is_a_missing_label_only_where_it_can_be_no_class(table, labels, classes, targets):
    source = table("x,y\n" + "".join(f"1,{label}\n" for label in labels.split()))
    schema = agree({"north": source.summary()})
    assert (schema.classes, source.load(schema).targets.tolist()) == (classes, targets)


@pytest.mark.parametrize("labels", ["1,-\n2,-\n", "1,yes\n2,-\n"])
def test_a_dash_beside_another_sites_yes_and_no_is_ambiguous(table, labels):
    north, south = table("x,y\n1,yes\n2,no\n"), table("x,y\n" + labels, "south.csv")
    with pytest.raises(TrisaFedError, match="at 'south', '-' may mean no or not known"):
        agree({"north": north.summary(), "south": south.summary()})


def test_spellings_of_a_class_are_one_class(table):
    source = table("x,y\n1,café\n1,café\n1,CAFE\u0301.\n1,tea\x00\n1,ｔｅａ\n1,tea\n1,tea\n")
    assert source.summary().classes == ["café", "tea"]
    assert source.load(None).targets.tolist() == [0, 0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize("label", ["x", "discharged"])
def test_a_site_cannot_take_another_column_for_the_label(table, tmp_path, label):
    schema = agree({"north": table("x,y\nyes,no\nno,yes\n").summary()})
    table("x,y,discharged\nyes,no,yes\n", "late.csv")
    with pytest.raises(TrisaFedError, match=f"the run predicts 'y', but --label is '{label}'"):
        open_source(str(tmp_path / "late.csv"), label=label).load(schema)
    table("x,result\nyes,yes\n", "renamed.csv")
    renamed = open_source(str(tmp_path / "renamed.csv"), label="result")
    assert renamed.load(schema).targets.tolist() == [1]


def test_a_column_in_another_unit_is_pointed_out(table, caplog):
    kilos, grams = (
        table("x,y\n" + "".join(f"{i * unit},{'ab'[i % 2]}\n" for i in range(50, 90)), name)
        for unit, name in [(1, "kilos.csv"), (1000, "grams.csv")]
    )
    alone = agree({"north": kilos.summary()})
    kilos.load(alone)
    assert not caplog.text
    grams.load(alone)
    assert "grams.csv: column 'x' is on another scale than the run's (64 ± 16)" in caplog.text
    kilos.load(agree({"north": kilos.summary(), "south": grams.summary()}))
    assert "kilos.csv: column 'x' is on another scale" in caplog.text


def test_new_rows_keep_their_identifiers_and_guesses_are_pointed_out(table, tmp_path, caplog):
    schema = agree({"north": table("x,town,y\n" + "1,Oslo,a\n2,Rome,b\n" * 5).summary()})
    table("Case ID,x,town\n007,1,OSLO\n\n,2,Olso\nB,-,\n", "new.csv")
    assert read_inputs(tmp_path / "new.csv", schema)[1] == {"Case ID": ["007", "", "B"]}
    unseen, empty = caplog.messages
    assert "row 4, column 'town': 'Olso' was rare or absent in training" in unseen
    assert "1 row(s) give the model no value, as row 5" in empty


def test_identifiers_stored_as_floats_or_decimals_keep_their_digits(tmp_path):
    columns = {"x": [1], "case_id": [12345678901.0], "id": pa.array([Decimal(2**53 + 1)])}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "new.parquet")
    names = read_inputs(tmp_path / "new.parquet", SCHEMA)[1]
    assert names == {"case_id": ["12345678901"], "id": ["9007199254740993"]}


def test_a_workbook_is_not_passed_over_in_silence(table, tmp_path, caplog):
    with pytest.raises(TrisaFedError, match="save its sheet as CSV UTF-8"):
        table(b"PK", "june.xlsx")
    open_source(str(tmp_path), label="y")
    assert "june.xlsx is a workbook, which is not read" in caplog.text
