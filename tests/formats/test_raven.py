from pathlib import Path

import pytest
from helpers import tone, write, write_sound

from fieldmark.common.species import Species
from fieldmark.corpus.soundscape_files import find_soundscapes
from fieldmark.errors import UserError
from fieldmark.formats.annotations import read_labelled
from fieldmark.project import load_config

DATA = Path("data")


def record(**seconds):
    for name, length_s in seconds.items():
        write_sound(DATA / f"{name.replace('__', '/')}.wav", tone(length_s))


def table(columns, *rows):
    lines = [f"Begin Time (s)|End Time (s)|{columns}", *rows]
    write(DATA / "all.selections.txt", "\n".join(lines).replace("|", "\t"))


def marks(species=()):
    return {
        file.path.relative_to(DATA).as_posix(): [(own.start_s, own.end_s, own.species.code) for own in file.annotations]
        for file in read_labelled(DATA).files(species)
    }


@pytest.mark.parametrize("folder", ["{}/", "D:\\Survey\\{}\\", "/Volumes/old/{}/"])
def test_begin_path_tells_files_of_one_name_apart(folder):
    record(north__x=10, south__x=10)
    north, south = folder.format("North"), folder.format("south")
    table(
        "Begin File|Begin Path|File Offset (s)|Species", f"6|8|x.wav|{north}x.wav|6|a", f"11|13|x.wav|{south}x.wav|1|b"
    )
    assert marks() == {"north/x.wav": [(6, 8, "a")], "south/x.wav": [(1, 3, "b")]}
    (DATA / "north/x.wav").unlink()
    assert marks() == {"south/x.wav": [(1, 3, "b")]}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["1|4|a.wav|x", "6|9|b.wav|y"], {"a.wav": [(1, 4, "x")], "b.wav": [(1, 4, "y")]}),
        (["1|4|a.wav|x", "12|13|c.wav|y"], {"a.wav": [(1, 4, "x")], "c.wav": [(2, 3, "y")]}),
        (["1|4|c.wav|x", "6|9|a.wav|y"], {"c.wav": [(1, 4, "x")], "a.wav": [(1, 4, "y")]}),
        (["6|9|b.wav|y"], {"b.wav": [(1, 4, "y")]}),
        (["1|4|a.wav|x", "2|3|b.wav|y"], {"a.wav": [(1, 4, "x")], "b.wav": [(2, 3, "y")]}),
    ],
    ids=["in order", "past an unmarked file", "out of order", "second file only", "times of each file"],
)
def test_without_file_offset_the_lengths_place_the_marks(rows, expected):
    record(a=5, b=5, c=5)
    table("Begin File|Species", *rows)
    assert marks() == expected


@pytest.mark.parametrize("second", ["8|9|c.wav|y", "70|71|c.wav|y"], ids=["two ways", "no way"])
def test_lengths_that_do_not_settle_it_are_refused(second):
    record(a=5, b=1, c=5)
    table("Begin File|Species", "1|2|a.wav|x", second)
    with pytest.raises(UserError, match="File Offset"):
        marks()


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ("Begin File|File Offset (s)|Species", ["4|7|a.wav|4|x", "11|12|c.wav|1|y"]),
        ("Begin File|End File|File Offset (s)|Species", ["4|7|a.wav|b.wav|4|x"]),
        ("Begin File|Species", ["4|7|a.wav|x", "8|9|b.wav|"]),
    ],
)
def test_a_mark_runs_from_one_file_into_the_next(columns, rows):
    record(a=5, b=5, c=5)
    table(columns, *rows)
    found = marks()
    assert (found["a.wav"], found["b.wav"][0]) == ([(4, 5, "x")], (0, 2, "x"))
    assert read_labelled(DATA).labels()["b.wav_5"] == {"x"}


def test_a_mark_past_either_end_of_a_single_file_stays_in_it():
    record(a=5, b=5)
    table("Begin File|File Offset (s)|Species", "-0.5|1|a.wav|-0.5|x", "3|6|a.wav|3|x")
    assert marks() == {"a.wav": [(0, 1, "x"), (3, 5, "x")]}


def test_the_column_that_names_the_models_species_is_used():
    record(a=5)
    table("Begin File|Common Name|Species Code", "0|3|a.wav|Made-up Tit|zzztit")
    species = [Species("other"), Species("Parus fictus_Made-up Tit", "Parus fictus", "Made-up Tit")]
    assert read_labelled(DATA).truth(["a.wav_5"], species).tolist() == [[False, True]]
    assert marks(species=species) == {"a.wav": [(0, 3, "Made-up Tit")]}
    assert marks(species=[Species("zzztit")]) == {"a.wav": [(0, 3, "zzztit")]}


def test_a_mark_labels_the_windows_that_hold_enough_of_it():
    record(a=20)
    table("Begin File|File Offset (s)|Species", "4.9|7|a.wav|4.9|a", "9|11|a.wav|9|b", "15|15|a.wav|15|point")
    assert list(read_labelled(DATA).labels().values()) == [set(), {"a", "b"}, {"b"}, {"point"}]


def test_a_competitions_rows_are_marks_too():
    record(train_soundscapes__a=20)
    rows = "filename,start,end,primary_label\na.wav,0,5,x;y\na.wav,5,10,\na.wav,15,20,y\n"
    write(DATA / "train_soundscapes_labels.csv", rows)
    assert marks() == {"train_soundscapes/a.wav": [(0, 5, "x"), (0, 5, "y"), (15, 20, "y")]}
    (file,) = read_labelled(DATA).files()
    assert file.spans == ((0, 10), (15, 20))
    assert not any(annotation.exact for annotation in file.annotations)


def test_rejected_unchecked_and_unnamed_marks_are_no_labels_and_no_species():
    write_sound("data/a.wav", tone(25))
    cells = [("robin", 1), ("pipit", 0), ("wren", ""), ("unknown", 1), ("?", 1)]
    rows = [f"{5 * at + 1}\t{5 * at + 4}\t{label}\t0.5\t{valid}" for at, (label, valid) in enumerate(cells)]
    write("data/a.txt", "\n".join(["Begin Time (s)\tEnd Time (s)\tSpecies\tConfidence\tValid", *rows]))
    assert list(read_labelled(Path("data")).labels().values()) == [{"robin"}, set(), set(), set(), set()]
    (file,) = find_soundscapes(load_config("laptop_field"), Path("data"))
    assert ([bird.code for bird in file.species()], [bird.code for bird in file.species(present=False)]) == (
        ["robin"],
        ["pipit"],
    )
    assert [own.start_s for own in file.annotations if own.present is None] == [11]

    write("data/a.txt", "Begin Time (s)\tEnd Time (s)\tSpecies\tValid\n1\t2\trobin\tperhaps")
    with pytest.raises(UserError, match="'perhaps' in the column Valid"):
        read_labelled(Path("data"))


def test_the_labels_of_birdclef_2021_find_their_dated_files():
    write_sound("data/train_soundscapes/7001_SSW_20170304.ogg", tone(10))
    write("data/train_soundscape_labels.csv", "row_id,site,audio_id,seconds,birds\n7001_SSW_5,SSW,7001,5,bkcchi\n")
    for labels in (Path("data/train_soundscape_labels.csv"), None):
        assert read_labelled(Path("data"), labels).soundscapes[0].path.name == "7001_SSW_20170304.ogg"
