import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from pydantic import ValidationError

from trisafed.common.data.disclosure import describe_labels, describe_numbers, describe_words
from trisafed.common.data.schema import Column, NotEnoughData, Schema, SiteSummary, agree
from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.settings import Settings
from trisafed.server.rules.agreement import Agreement

AGE = Column(name="age", kind="number", centre=40, scale=3)


def site(labels=("a", "b"), columns=(AGE,)):
    worded = any(isinstance(label, str) for label in labels)
    target, classes = describe_labels("y", Counter(labels) if worded else np.array(labels, float))
    return SiteSummary(kind="table", columns=list(columns), target=target, classes=classes)


def test_sites_agree_whatever_their_order_and_spelling():
    north = site(["Dog", "cat"])
    south = site(["dog", "emu"], [Column(name="AGE", kind="number", centre=48, scale=3)])
    schema = agree({"north": north, "south": south})
    assert schema == agree({"south": south, "north": north})
    assert schema.classes == ["cat", "Dog", "emu"]
    assert schema.columns == [Column(name="age", kind="number", centre=44, scale=5)]
    assert Schema.model_validate_json(schema.model_dump_json()) == schema


@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        ([[1], [3]], {}, ["0", "1", "2", "3"]),
        ([[1], [-1]], {}, ["-1", "1"]),
        ([[2001] * 5, [404] * 5], {}, ["404", "2001"]),
        ([["Yes"], ["TRUE", "FALSE"]], {}, ["FALSE", "TRUE"]),
        ([["b"], []], {"classes": ["c", "a"]}, ["c", "a", "b"]),
        ([[1, 2], [0.5, 1.5, 2.5]], {}, []),
        ([[10200, 9800, 11000]], {}, []),
        ([[1, 2, 3]], {"task": "regression"}, []),
    ],
)
def test_labels_become_classes_or_amounts(labels, options, classes):
    schema = agree({str(i): site(held) for i, held in enumerate(labels)}, **options)
    assert (schema.classes, schema.task) == (classes, "classification" if classes else "regression")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (site(columns=[Column(name="sex")]), "'south' lacks the column 'age' of 'north'"),
        (site(columns=[Column(name="age", kind="category")]), "'age' holds number .* 'south'"),
        (
            SiteSummary(kind="table", columns=[Column(name="y")], target=AGE),
            "'south' predicts 'age', but 'north' predicts 'y'",
        ),
        (site([0, 1]), "'y' holds numbers at 'south', but words at 'north'"),
        (SiteSummary(kind="images"), "table at 'north', but images at 'south'"),
    ],
)
def test_a_conflict_names_the_site_and_column(other, message):
    with pytest.raises(TrisaFedError, match=message):
        agree({"north": site(), "south": other})


def test_a_site_with_the_wrong_file_shuts_others_out_only_while_it_is_there():
    agreement = Agreement(Settings(), None)
    agreement.add("wrong", site(columns=[Column(name="sex")]), now=0)
    with pytest.raises(Refused, match="lacks the column"):
        agreement.add("north", site(), now=5)
    agreement.add("north", site(), now=11)
    agreement.add("south", site(), now=60)
    assert (agreement.names, agreement.schema().columns) == ({"north", "south"}, [AGE])


def test_many_whole_numbers_need_a_stated_task():
    with pytest.raises(TrisaFedError, match="may be classes or amounts"):
        agree({"north": site(list(range(18, 90)) * 5)})


@pytest.mark.parametrize("labels", [[], ["a"], [10200.5]])
def test_too_little_data_is_a_reason_to_wait(labels):
    with pytest.raises(NotEnoughData):
        agree({"north": site(labels)})


@pytest.mark.parametrize(
    ("values", "centre", "scale"),
    [
        ([52_345, 61_000], 0, 0),
        ([52_345, 61_000, 9e9], 0, 100_000),
        ([37.2] * 50, 0, 100),
        ([*range(30, 70), 9e9], 48, 16),
    ],
)
def test_numbers_are_shared_coarsely_and_only_from_enough_rows(values, centre, scale):
    column = describe_numbers("x", np.array(values, float))
    assert (column.centre, column.scale) == (centre, scale)


def test_rare_values_are_never_shared():
    assert describe_words("job", {"nurse": 9, "mayor": 4}).categories == ["nurse"]
    names = {f"person {i}": 1 for i in range(40)} | {"john smith": 6}
    assert describe_words("name", names) == Column(name="name", kind="text")


@pytest.mark.parametrize("field", [{"centre": np.nan}, {"scale": np.inf}, {"name": "a\x1b[2J"}])
def test_a_malformed_summary_is_rejected(field):
    with pytest.raises(ValidationError):
        Column(**field)


def test_agreeing_needs_neither_torch_nor_pyarrow():
    code = (
        "import sys, trisafed.common.data.schema; assert not {'torch','pyarrow'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
