import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL_SCENES, rows_of, write
from sklearn.metrics import roc_auc_score

from fieldmark.formats import birdclef, raven
from fieldmark.formats.competition import read_competition
from fieldmark.formats.training_data import listed_species, read_collection
from fieldmark.kernel import run_kernel
from fieldmark.models.run_folder import open_run
from fieldmark.schema import Paths

CODES = {"booming": "0123", "falling": "22961", "honking": "47158son01", "rising": "nan", "trilling": "NA"}
CODES["whistling"] = "1e5"
CLASSES = ["without", *reversed(CODES.values())]


@pytest.fixture
def clef(data):
    """The generated data in the layout of 2026, with awkward labels and a class that has no clip."""
    lines = ["primary_label,secondary_labels,author,filename"]
    for row in rows_of(data / "train.csv"):
        code, name = CODES[row["ebird_code"]], row["filename"].replace(".mp3", ".flac")
        Path("clef/train_audio", code).mkdir(parents=True, exist_ok=True)
        shutil.copy(data / "audio" / row["ebird_code"] / name, f"clef/train_audio/{code}")
        lines.append(f"{code},\"['0123', 'unlisted']\",{row['author']},{code}/{name}")
    write("clef/train.csv", "\n".join(lines))
    names = "".join(f"{code},Avis {name},{name} demobird\n" for name, code in CODES.items())
    write("clef/taxonomy.csv", f"primary_label,scientific_name,common_name\n{names}")
    for folder in ("test_soundscapes", "train_soundscapes"):
        shutil.copytree(data / "test_audio", f"clef/{folder}", ignore=shutil.ignore_patterns("*[45].flac"))
    sample, labels = [",".join(["row_id", *CLASSES])], ["filename,start,end,primary_label"]
    for row in rows_of(data / "solution.csv")[:48]:
        name, end_s = row["row_id"].split("_")[2:]
        sample.append(f"{name}_{end_s}" + ",0.1" * len(CLASSES))
        birds = ";".join(CODES.get(bird, "") for bird in row["birds"].split())
        labels.append(f"{name}.ogg,00:00:{int(end_s) - 5:02},00:00:{int(end_s):02},{birds}")
    write("clef/sample_submission.csv", "\n".join(sample))
    write("clef/train_soundscapes_labels.csv", "\n".join(labels))
    return Path("clef")


def test_from_training_to_a_submission_like_the_sample(clef, run, fp32):
    run("--config", "birdclef", "--data", clef, "--out", "run", *SMALL_SCENES, "folds=0", "rounds=1")
    authors = {Path(row["filename"]).stem: row["author"] for row in rows_of(clef / "train.csv")}
    recordings = [row for row in rows_of("run/folds.csv") if row["species_code"]]
    sides = {(authors[row["recording"].split("/")[1]], row["fold"]) for row in recordings}
    assert len(sides) == len(set(authors.values()))
    assert open_run("run").species[0].scientific_name == "Avis booming"

    assert "without" in run("submit", "--model", "run", "--data", clef, "--out", "s.csv")
    rows, sample = rows_of("s.csv"), rows_of(clef / "sample_submission.csv")
    assert list(rows[0]) == list(sample[0])
    assert [row["row_id"] for row in rows] == [row["row_id"] for row in sample]
    assert {float(row["without"]) for row in rows} == {0}

    labels = [row["primary_label"].split(";") for row in rows_of(clef / "train_soundscapes_labels.csv")]
    present = [code for code in CLASSES if any(code in row for row in labels)]
    expected = roc_auc_score(
        np.array([[code in row for code in present] for row in labels]),
        np.array([[float(row[code]) for code in present] for row in rows]),
    )
    assert f"macro_auc {expected:.4f}" in run("score", "s.csv", clef / "train_soundscapes_labels.csv")
    run("evaluate", "--model", "run", "--data", clef)
    figures = json.loads(Path("run/evaluation/metrics.json").read_text())
    assert figures["macro_auc"] == pytest.approx(expected, abs=1e-3)

    run("bundle", "--model", "run", "--out", "bundle", "--skip-wheels")
    run_kernel(".", "kernel.csv")
    assert rows_of("kernel.csv") == rows


def test_secondary_labels_are_kept_where_they_are_species(clef):
    collection = read_collection(Paths(data=clef), extra="auto", needs_noise=False)
    assert {recording.secondary for recording in collection.recordings} == {("0123",)}


def test_a_placeholder_sample_gives_way_to_the_test_files(clef):
    write(clef / "sample_submission.csv", "row_id,0123\nother_5,0\nother_10,0\nother_15,0\n")
    assert read_competition(clef).row_ids[:13:12] == ["soundscape0_5", "soundscape1_5"]
    shutil.rmtree(clef / "test_soundscapes")
    assert read_competition(clef).row_ids == ["other_5", "other_10", "other_15"]


@pytest.mark.parametrize(("year", "classes", "first"), [(2024, 182, "asbfly"), (2026, 234, "1161364")])
def test_the_real_sample_submissions(tables, year, classes, first):
    shutil.copy(tables / f"birdclef/{year}_sample_submission.csv", "sample_submission.csv")
    shutil.copy(tables / "birdclef/2026_taxonomy.csv", "taxonomy.csv")
    species = listed_species(Path())
    assert (len(species), species[0].code) == (classes, first)
    assert all(each.scientific_name for each in species) == (year == 2026)


def test_the_real_training_table_and_soundscape_labels(tables):
    shutil.copy(tables / "birdclef/2023_train_metadata_head.csv", "train_metadata.csv")
    assert {each.code: each.common_name for each in listed_species(Path())}["refwar2"] == "Red-fronted Prinia"
    labels = birdclef.read_labels(tables / "birdclef/2026_train_soundscapes_labels.csv")
    assert labels["BC2026_Train_0039_S22_20211231_201500_10"] == {"22961", "23158", "24321", "517063", "65380"}


def test_the_real_cornell_raven_and_audacity_tables(tables):
    competition = read_competition(tables / "cornell")
    assert competition.row_ids == [row["row_id"] for row in rows_of(tables / "cornell/sample_submission.csv")]
    for path in [*tables.glob("raven/*.txt"), *tables.glob("audacity/*.txt")]:
        assert raven.is_label_file(path)
        assert bool(raven.read_marks(path)) != path.name.startswith("Empty")
