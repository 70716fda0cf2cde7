import csv
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.errors import UserError
from fieldmark.formats import tables
from fieldmark.formats.birdclef import read_probabilities
from fieldmark.formats.tables import has_columns, read_chunks, read_results, read_table, write_table


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(tables.log, "warning", said.append)
    return said


def in_chunks(path, *required, **options):
    chunks = list(read_chunks(path, *required, **options))
    return [(line, row) for chunk in chunks for line, row in zip(chunk.lines, chunk.rows, strict=True)]


@pytest.mark.parametrize("read", [read_table, in_chunks])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('b,2,"loud\nc,3,x\n', "line 3.*not closed"),
        ('b,2,"loud\nc,3,x\nd,4,far"\n', "line 3.*up to line 5"),
        ('b,2,"loud\nc,3,"far\n', "line 3.*up to line 4"),
        ('"b,2,x\nc",3,x\n', "line 3.*up to line 4"),
        ("\nb,2,x,y\n", "line 4: 4 cells under 3 columns"),
    ],
)
def test_a_stray_quote_or_cell_is_named_by_its_line(read, body, cause):
    with pytest.raises(UserError, match=cause):
        read(write("t.csv", f"name,n,note\na,1,x\n{body}"), "name")


def test_short_rows_between_stray_quotes_are_warned_of(warnings):
    read_table(write("t.csv", 'name,n,note\na,1,"x\nb,2"\n'), "name")
    assert "line 2" in warnings[0]


def test_line_numbers_allow_for_titles_empty_rows_and_cells_of_several_lines(warnings):
    text = 'Title\nname,n,note\n\na,1,"two\nlines"\n,,\n"",""\nb\nname,n,note\nc,3,5" wide,,\n'
    table = read_table(write("t.csv", text), "name")
    assert table.rows == [["a", "1", "two\nlines"], ["b", "", ""], ["c", "3", '5" wide']]
    assert table.lines == [4, 8, 10]
    assert not warnings


@given(st.lists(st.lists(st.text('a1 ",;\r\n\t', max_size=5), min_size=2, max_size=2), max_size=4))
def test_a_line_break_in_a_cell_never_splits_a_row(pairs):
    rows = [["x", f"a{first}a", f"a{second}a", *"1234567"] for first, second in pairs]
    header = list("abcdefghij")
    write_table(path := Path("t.csv"), header, rows)
    with path.open(newline="") as file:
        assert list(csv.reader(file)) == [header, *rows]
    assert read_table(path, "a").rows == rows
    write_table(path, header, rows, separator="\t")
    assert [line.count(b"\t") for line in path.read_bytes().splitlines()] == [9] * (len(rows) + 1)


def test_unknown_columns_are_named_with_a_suggestion(warnings):
    table = read_table(write("t.csv", "Folder,recorder_zone,\n"), "folder")
    table.warn_of_unknown("folder", "recorder zone")
    assert not warnings
    table.warn_of_unknown("folder", "site", "clock_zone")
    assert "'recorder_zone' is ignored. Did you mean 'clock_zone'?" in warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_chunks_hold_the_wanted_cells_of_a_table_past_the_limits(monkeypatch, encoding):
    monkeypatch.setattr(tables, "CHUNK_CELLS", 20)
    monkeypatch.setattr(tables, "BLOCK_BYTES", 64)
    monkeypatch.setattr(tables, "MAX_LINES", 10)
    path = write("t.csv", "file;x;Verdict;n\n" + "a;1; ;2\n" * 50 + "é;1;right;3\n", encoding)
    assert has_columns(path, "verdict")
    assert in_chunks(path, "file", "verdict", keep=["n", "absent"], only_filled="verdict") == [
        (52, ["é", "right", "3"])
    ]
    assert len(in_chunks(path, "file")) == 51
    with pytest.raises(UserError, match="more than 10 lines"):
        read_table(path, "file")


def test_the_memory_for_chunks_does_not_grow_with_the_table(monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_CELLS", 2000)
    monkeypatch.setattr(tables, "BLOCK_BYTES", 2**14)
    path = write("t.csv", "file,verdict\n" + f"{'a' * 100},\n" * 50_000)
    read_table(write("first.csv", "a\n"), "a")
    tracemalloc.start()
    assert in_chunks(path, "file", "verdict", only_filled="verdict") == []
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize(
    "text",
    [
        "row_id,a,007\n01,0.5,1\nnan,1e-3,0\n",
        "Title\n;Row ID;a;007;Usage\n0;01;0,5;1;Public\n;;;;\n1;nan;0,001;0;Private\n",
        'row_id,a,007\n01,"0,5",1\nrow_id,a,007\nnan, 0.001 ,0\n',
    ],
)
def test_probabilities_are_numbers_and_row_ids_text(text):
    row_ids, classes, values = read_probabilities(write("p.csv", text))
    assert (row_ids, classes, values.tolist()) == (["01", "nan"], ["a", "007"], [[0.5, 1], [0.001, 0]])


@pytest.mark.parametrize("cell", ["", "nan", "inf", "True", "x"])
def test_a_probability_that_is_no_number_is_named(cell):
    with pytest.raises(UserError, match=f"line 3: '{cell}' is not a number"):
        read_probabilities(write("p.csv", f"row_id,a,b\n\nr,0.5,{cell}\n"))


def test_results_come_back_as_they_were_written():
    rows = [("0123", "=a\rb", -1.5, 1), ("NA", "", "NA", 2), ("nan", "'s", "-2.0", 3)]
    write_table(path := Path("r.csv"), ["code", "file", "score", "n"], rows)
    frame = read_results(path, numbers=["score", "n", "absent"])
    assert frame["code"].tolist() == ["0123", "NA", "nan"]
    assert frame["file"].tolist() == ["=a\rb", "", "'s"]
    assert frame["score"].fillna(9).tolist() == [-1.5, 9, -2]
    assert frame["n"].dtype.kind == "i"
    write_table(path, ["code", "n"], [])
    assert read_results(path, numbers=["n"]).shape == (0, 2)


def test_writing_and_looking_for_columns_need_no_pandas():
    program = (
        "import sys, pathlib; from fieldmark.formats.tables import *; path = pathlib.Path('t.csv');"
        "write_table(path, ['a'], []); assert has_columns(path, 'a'); assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
