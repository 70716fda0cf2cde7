from pathlib import Path

import pytest
from helpers import rows_of, write
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.common.recordings import Row
from fieldmark.common.species import Species
from fieldmark.errors import UserError
from fieldmark.formats import birdclef, cornell, raven
from fieldmark.formats.cornell import read_birds
from fieldmark.formats.raven import Selection
from fieldmark.formats.species_list import read_species_list
from fieldmark.formats.tables import read_table, write_table
from fieldmark.formats.training_data import listed_species, read_collection
from fieldmark.schema import Paths

CLEAN = "site,row_id,seconds,audio_id\nsite_1,é_5,5.0,007\nsite_3,whole,,nan\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", ";").replace("5.0", "5,0").replace("\n", "\r\n"), "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (f"My table\n\n{CLEAN},,,\n".replace("row_id", " Row ID"), "utf-8"),
    ],
)
def test_a_resaved_table_gives_the_same_rows(text, encoding):
    expected = {"007": [Row("é_5", 5)], "nan": [Row("whole", None)]}, ["é_5", "whole"]
    assert cornell.read_test_rows(write("test.csv", text, encoding)) == expected


@pytest.mark.parametrize("name", ["Sołowiej", "砾蠢队扯", "\N{MINUS SIGN}3"])
def test_utf8_is_never_taken_for_another_encoding(name):
    assert read_table(write("t.csv", f"name,n\n{name},1\n"), "name").filled("name") == [name]


def test_an_empty_file_is_called_empty():
    with pytest.raises(UserError, match="It is empty"):
        read_table(write("t.csv", ""), "name")


def test_spellings_of_one_code_are_one_species_and_find_a_macs_folder():
    write("d/train.csv", "ebird_code,filename\nHÉRON,a\nhéron,b\nhe\u0301ron,c\nhéron,d\n")
    write("d/train_extended.csv", "ebird_code,filename\nHéron,e\n")
    for name in "abcd":
        write(f"d/audio/he\u0301ron/{name}.wav", "")
    write("d/extra_audio/héron/e.wav", "")
    collection = read_collection(Paths(data=Path("d")), extra=True, needs_noise=False)
    assert collection.species == listed_species(Path("d")) == (Species("héron"),)
    assert [(each.code, each.path.stem) for each in collection.recordings] == [("héron", name) for name in "abcde"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("5.0", "five", "line 2.*not a number"), ("whole", "é_5", "line 3.*twice"), ("seconds", "s", "needs a header")],
)
def test_a_wrong_table_names_the_line_and_the_cause(old, new, cause):
    with pytest.raises(UserError, match=cause):
        cornell.read_test_rows(write("test.csv", CLEAN.replace(old, new)))


@given(st.lists(st.text('ab é=+-@,;"0', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5))
def test_text_survives_a_round_trip_and_never_starts_a_formula(cells):
    write_table(path := Path("t.csv"), ["name", "n"], [(cell, 1) for cell in cells])
    assert read_table(path, "name", "n").filled("name") == cells
    assert not any(row["name"].startswith(tuple("=+-@")) for row in rows_of(path))


def test_raven_counts_a_selection_once_and_audacity_passes_over_frequencies():
    table = (
        "Selection\tView\tBegin Time (s)\tEnd Time (s)\tBird\n1\tWaveform 1\t1,5\t2\ta\n1\tSpectrogram 1\t1,5\t2\ta\n"
    )
    assert raven.read_marks(write("r.txt", table), "bird") == [Selection(1.5, 2, "a")]
    with pytest.raises(UserError, match="--label-column"):
        raven.read_marks(Path("r.txt"))
    assert raven.read_marks(write("a.txt", "1.5\t2\ta\n\\\t100\t900\n")) == [Selection(1.5, 2, "a")]


def test_birdclef_labels_are_text_and_repeats_count_once():
    row = "f.ogg,00:01:00,00:01:05,0123;b\n"
    assert birdclef.read_labels(write("l.csv", f"filename,start,end,primary_label\n{row}{row}")) == {
        "f_65": {"0123", "b"}
    }
    assert birdclef.split_labels("['a', '22']") == ["a", "22"]
    assert birdclef.split_labels("['']") == []


def test_a_species_list_takes_birdnet_labels_and_bare_names():
    listed = read_species_list(write("list.txt", "Turdus migratorius_American Robin\r\n\r\nBlue Jay\r\n", "utf-8-sig"))
    assert [(each.scientific_name, str(each)) for each in listed] == [
        ("Turdus migratorius", "American Robin"),
        ("", "Blue Jay"),
    ]


def test_no_break_spaces_and_a_full_stop_after_nocall_change_nothing():
    path = write("s.csv", "row_id,birds\nsite\N{NO-BREAK SPACE}1,Nocall.\n0123,nan NA\n")
    assert read_birds(path) == {"site 1": set(), "0123": {"nan", "NA"}}
