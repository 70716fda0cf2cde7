"""How often `identify` is sure: of its own species, of other birds, and of photos without a bird.

python benchmarks/none_of_these.py --model RUN --known cub20/test --others ssw_mini --bird-free voc_birds
    [--left-out cub20]

`--known` has a folder for each species. Of `--others`, in SSW60's layout, every photo is taken whose species the model
lacks. `--bird-free` holds COCO files, of which the photos without a box are taken. With `--left-out`, `photos_laptop`
is trained without each species of that set in turn, and asked about that species' test photos.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from fieldmark import load_config, load_paths, train_audiovisual
from fieldmark.common.logging import log
from fieldmark.common.species import match
from fieldmark.formats.media_sets import Ssw60
from fieldmark.identify import identify_media
from fieldmark.models.registry import find_model


def other_species(data: Path, model: Path) -> list[Path]:
    ssw60 = Ssw60(data)
    places = match(ssw60.species, find_model(model).describe().species)
    photos = [each for split in ("train", "validation", "test") for each in ssw60.assets("images_inat", split)]
    return [each.path for each in photos if places[each.label] is None]


def bird_free(data: Path) -> list[Path]:
    photos = []
    for file in sorted(data.glob("*.json")):
        document = json.loads(file.read_bytes())
        with_birds = {box["image_id"] for box in document["annotations"]}
        photos += [data / file.stem / each["file_name"] for each in document["images"] if each["id"] not in with_birds]
    return photos


def sure_of_left_out(data: Path) -> dict[str, float]:
    """Return for each species the share of its test photos that a model without it names for sure."""
    shares = {}
    species = sorted(path.name for path in (data / "train").iterdir())
    for left_out in species:
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / "photos").mkdir()
            for name in set(species) - {left_out}:
                (folder / "photos" / name).symlink_to((data / "train" / name).resolve())
            train_audiovisual(load_config("photos_laptop"), load_paths(data=folder / "photos"), folder / "run")
            table = identify_media([data / "test" / left_out], [folder / "run"], folder / "out.csv", top=1)
            shares[left_out] = (table.identifications["unsure"] == "no").mean()
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--known", "--others", "--bird-free"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--left-out", type=Path)
    options = parser.parse_args()
    log.setLevel("WARNING")
    sets = {
        "its own species (target: at least 85%)": [options.known],
        "other species (at most 10%)": other_species(options.others, options.model),
        "no bird (at most 5%)": bird_free(options.bird_free),
    }
    for title, sources in sets.items():
        with TemporaryDirectory() as out:
            table = identify_media(sources, [options.model], Path(out, "out.csv"), top=1).identifications
        sure = table["unsure"] == "no"
        print(
            f"{title}: sure of {sure.sum()} of {len(table)} photos, {sure.mean():.1%}; "
            f"none of these {(table['none_of_these'] == 'yes').mean():.1%}; "
            f"sure by the score alone {(table['score'] >= 0.6).mean():.1%}"
        )
    if options.left_out:
        shares = sure_of_left_out(options.left_out)
        print(", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share))
        print(f"a left-out species (at most 20%): sure of a wrong name for {sum(shares.values()) / len(shares):.1%}")


if __name__ == "__main__":
    main()
