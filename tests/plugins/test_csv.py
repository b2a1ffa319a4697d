import numpy as np
import pytest

import shoal
from support.samples import contents, everything

CLEAN = """\
length,weight,kind
1.5,1200,rosé
-2.25,35,red
0.125,4000.5,white wine
7,12,red
3,8,rosé
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def create(text, test=None, **options):
        (file := tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        if test is not None:
            (tmp_path / "b.csv").write_text(test)
            options["test_path"] = tmp_path / "b.csv"
        return shoal.create("dataset", "csv", path=file, **options)

    return create


def test_the_values_are_those_of_the_file(load, capsys):
    dataset = load(CLEAN, "KIND,weight,length\nred,2,1\n", standardize=False)
    inputs, labels = everything(dataset, "train")
    assert inputs.tolist() == [[1.5, 1200], [-2.25, 35], [0.125, 4000.5], [7, 12], [3, 8]]
    assert labels.tolist() == [1, 0, 2, 0, 1]
    assert dataset.class_names == ["red", "rosé", "white wine"]
    assert everything(dataset, "test")[0].tolist() == [[1, 2]]
    assert "The label is the last column, kind" in capsys.readouterr().err


SAVED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian": b"\xfe\xff" + CLEAN.encode("utf-16-be"),
    "CR": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200").replace("4000", "4\N{NO-BREAK SPACE}000"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "a line break in a cell": CLEAN.replace("white wine", '"white\nwine"'),
    "sep line": "sep=;\n" + GERMAN,
    "title and empty rows": "Wines, 2024\n\n" + GERMAN.replace("\n", "\n;;\n\n"),
    "empty columns": "," + CLEAN.replace("\n", ",,\n,")[:-1],
    "spaces": CLEAN.replace(",", " , ").replace("-", "\N{MINUS SIGN}"),
    "a decomposed accent": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_spreadsheets_save_it_loads_as_a_clean_one(load, form):
    saved, clean = load(SAVED[form]), load(CLEAN)
    assert contents(saved) == contents(clean) and saved.class_names == clean.class_names


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        (CLEAN.encode("cp1252"), "line 2: this is not utf-8 text", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16-le"), "line 1: this is not utf-8", {"encoding": "utf-16"}),
        (CLEAN.partition("\n")[2], "line 1: the first row holds numbers", {"header": False}),
        ("," + CLEAN.replace("\n", "\n0,")[:-2], "column 1 has no name", {"ignore": [1]}),
        ("id," + CLEAN.replace("\n", "\nA,")[:-2], r"line 2, column 1 \(id\)", {"ignore": ["ID"]}),
    ],
)
def test_the_option_that_a_message_names_is_the_remedy(load, text, message, remedy):
    with pytest.raises(shoal.DataError, match=rf"{message}.*dataset\.{next(iter(remedy))}"):
        load(text)
    assert contents(load(text, **remedy)) == contents(load(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("35", ""), r"line 3, column 2 \(weight\): the value is missing"),
        ("\n\n" + CLEAN.replace("35", "#DIV/0!"), "line 5, column 2 .*'#DIV/0!' is not a plain"),
        (CLEAN.replace("35", "inf"), "line 3, column 2 .*'inf' is not a plain number"),
        (CLEAN.replace("35", "3_5"), "'3_5' is not a plain number"),
        (GERMAN.replace("35", "3.5"), "'3.5' is not a plain number with the decimal mark ','"),
        (CLEAN.replace("12,red", "12,"), r"line 5, column 3 \(kind\): the label '' is missing"),
        (CLEAN.replace("12,red", "12,NA"), "the label 'NA' is missing"),
        (CLEAN.replace("12,red", "12,0.5"), "line 5, .*the label '0.5' is not a whole number"),
        (CLEAN.replace("12,red", "12,Red"), "line 5, .*'Red' and 'red' differ only in case"),
        (CLEAN.replace("12,red", "red"), "line 5, column 3 .*ends after 2 of 3 cells"),
        (CLEAN.replace("white ", "white,"), "line 4, column 4: the table has only 3 columns"),
        (CLEAN.replace("white", '"white'), "line 4: .*each quote is closed"),
        ("a;b\n1.234;x\n5;y\n", "line 2, column 1: '1.234' may be 1.234 or 1234"),
        (CLEAN.replace("weight", "Length"), "several columns called 'length'"),
        ("length,kind\n", "no rows below"),
        ("", "no table"),
        (b"PK\x03\x04\x14\0\0\0", "Save the table as 'CSV UTF-8'"),
    ],
)
def test_the_cause_and_the_place_are_named(load, text, message):
    with pytest.raises(shoal.DataError, match=message):
        load(text)


def test_scaling_and_filling_in_use_the_training_rows_alone(load):
    dataset = load(
        "Label,a,same,town\n10,1,0.1,b\n9,NA,0.1,a\n9.0,5,0.1,b\n",
        "Label,a,same,town\n9,103,1.1,a\n10,,0.1,b\n",
        missing="mean",
        categorical=["town"],
    )
    train, labels = everything(dataset, "train")
    np.testing.assert_allclose(train, [[-1, 0, 0, 1], [0, 0, 1, 0], [1, 0, 0, 1]], atol=1e-6)
    test = everything(dataset, "test")[0]
    np.testing.assert_allclose(test, [[50, 1, 1, 0], [0, 0, 0, 1]], atol=1e-6)
    assert labels.tolist() == [1, 0, 0] and dataset.class_names == ["9", "10"]
