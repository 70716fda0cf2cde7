import zipfile
from datetime import date
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import stand_ins
from helpers import write_sound

from fieldmark.common.species import Species
from fieldmark.errors import UserError
from fieldmark.models.languages import common_names
from fieldmark.models.pretrained import BIRDNET_2_ZIP, BIRDNET_3_LABELS, BIRDNET_3_NETWORK, GEOMODEL, ZENODO
from fieldmark.models.ranges import ALL_YEAR, MIN_PROBABILITY, open_ranges, week_of
from fieldmark.models.registry import open_model

# As different lists name them.
SPECIES = [
    Species("Turdus merula"),
    Species("x", "Turdus migratorius", "Robin"),
    Species("Barn Swallow"),
    Species("dodo", "Raphus cucullatus", "Dodo"),
]


@pytest.fixture
def mirror(tmp_path):
    with stand_ins.publisher(tmp_path) as server:
        yield server


def test_weeks_start_on_days_1_8_15_and_22():
    assert [week_of(date(2024, 1, day)) for day in (1, 7, 8, 14, 15, 21, 22, 29, 31)] == [1, 1, 2, 2, 3, 3, 4, 4, 4]
    assert week_of(date(2024, 2, 1)) == 5
    assert week_of(date(2024, 12, 31)) == 48


@pytest.mark.parametrize("source", ["birdnet-3", "birdnet-2.4", "perch-2", "", "/a/model/that/moved.tflite"])
def test_any_species_list_is_judged_by_place_and_week(source, mirror):
    ranges = open_ranges(SPECIES, source)
    likely = ranges.probabilities(53, [-7.5, -120, -7.5, -7.5], [2, 2, 30, 2]) >= MIN_PROBABILITY
    assert likely.astype(int).tolist() == [[1, 0, 0, 1], [0, 1, 0, 1], [1, 0, 1, 1], [1, 0, 0, 1]]
    assert ranges.known.tolist() == [True, True, True, False]
    assert ranges.probabilities([], [], []).shape == (0, 4)
    assert (BIRDNET_2_ZIP if source == "birdnet-2.4" else GEOMODEL).name in mirror.asked
    assert BIRDNET_3_NETWORK.name not in mirror.asked


def test_the_geomodel_joins_by_id_and_its_year_is_the_best_week(mirror):
    renamed = [("BN3", "Cecropis olim", "Old Swallow", "", ""), *stand_ins.RANGED[1:]]
    file, sums = mirror.file(GEOMODEL), mirror.folder / "SHA256SUMS"
    old_sum = sha256(file.read_bytes()).hexdigest()
    file.write_bytes(stand_ins.geomodel_zip(renamed))
    sums.write_text(sums.read_text().replace(old_sum, sha256(file.read_bytes()).hexdigest()))
    ranges = open_ranges(open_model("birdnet-3").species, "birdnet-3")
    assert ranges.probabilities(53, -7.5, [1, ALL_YEAR])[:, 2] == pytest.approx([0, 1], abs=1e-5)


def test_a_range_model_beside_the_file_comes_first_and_then_a_cached_one(mirror):
    old = stand_ins.write_files("old", stand_ins.birdnet_2_files())
    files = {BIRDNET_3_NETWORK.name: stand_ins.birdnet_3(), BIRDNET_3_LABELS.name: stand_ins.label_table()}
    new = stand_ins.write_files("new", files)
    zipfile.ZipFile(mirror.file(GEOMODEL)).extractall(new)
    assert "v2.4" in open_ranges(SPECIES, str(old)).name
    assert "Geomodel" in open_ranges(SPECIES, str(new)).name
    assert not mirror.asked
    open_model("birdnet-2.4")
    assert "v2.4" in open_ranges(SPECIES, "perch-2").name
    assert GEOMODEL.name not in mirror.asked


def test_an_adapted_model_keeps_the_range_model_and_names_that_lay_beside_its_base(mirror, run):
    old = stand_ins.write_files("old", stand_ins.birdnet_2_files())
    for seed, folder in enumerate(("Pica pica", "Noise")):
        write_sound(f"clips/{folder}/a.wav", np.random.default_rng(seed).normal(0, 0.1, 144_000), 48_000)
    run("adapt", "--model", old, "--data", "clips", "--out", "adapted")
    options = ("--lat", 53, "--lon", -7.5, "--language", "de")
    printed = run("scan", "clips", "--model", "adapted", "--out", "scan", *options)
    assert "v2.4's range model" in printed
    assert "Elster" in printed
    assert not mirror.asked


def test_bad_places_and_no_range_model_get_a_message(mirror, monkeypatch):
    ranges = open_ranges(SPECIES, "birdnet-2.4")
    for place in ((91, 0, 1), (0, 181, 1), (np.nan, 0, 1), (0, 0, 49), (0, 0, 0)):
        with pytest.raises(UserError, match="runs from"):
            ranges.probabilities(*place)
    monkeypatch.delenv(ZENODO.variable)
    with pytest.raises(UserError, match="leave the coordinates out"):
        open_ranges(SPECIES, "birdnet-3")


def test_the_real_range_model_knows_ireland_from_california(birdnet_file):
    ranges = open_ranges([Species("Goldcrest"), Species("Wrentit"), Species("Common Cuckoo")], str(birdnet_file))
    likely = ranges.probabilities([53, 53, 37], [-7.5, -7.5, -122], [2, 19, ALL_YEAR]) >= MIN_PROBABILITY
    assert likely.astype(int).tolist() == [[1, 0, 0], [1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("source", ["birdnet-3", "birdnet-2.4", ""])
@pytest.mark.parametrize("language", ["de", "German", " DE-at "])
def test_common_names_for_any_species_list(source, language, mirror):
    if source:
        open_model(source)
    assert common_names(SPECIES, language, source) == ("Amsel", "Wanderdrossel", "Rauchschwalbe", "Dodo")


def test_a_language_that_the_models_own_labels_lack_comes_from_the_others(mirror):
    folder = str(stand_ins.write_files("old", stand_ins.birdnet_2_files()))
    assert common_names(SPECIES, "fi", folder)[:2] == ("mustarastas", "Robin")
    assert common_names(SPECIES, "en", folder)[0] == "Eurasian Blackbird"
    assert not mirror.asked
    assert common_names(SPECIES, "zh", folder)[0] == "乌鸫"


def test_an_unknown_language_gets_a_suggestion_and_no_download(mirror):
    with pytest.raises(UserError, match="Did you mean 'german'"):
        common_names(SPECIES, "Germna")
    assert not Path("cache").exists()
    with pytest.raises(UserError, match="There are: de, en_us, zh_cn"):
        common_names(SPECIES, "fr")
