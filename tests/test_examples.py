"""The example of each public function runs. Later ones use what earlier ones wrote."""

import inspect
import re
import shutil
import textwrap
from pathlib import Path

import generated_media as media
from helpers import ROOT, SMALL_SCENES, rows_of, tone, write_small_configs, write_sound
from stand_ins import publisher

import fieldmark

REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")
FUNCTIONS = [
    getattr(fieldmark, name) for name in dict.fromkeys(re.findall(r"`(\w+)\(", REFERENCE)) if name in fieldmark.__all__
]


def _doc(function):
    return inspect.getdoc(function.evaluate_media if inspect.ismodule(function) else function)


def test_every_example_runs(tmp_path, data, demo_run, fused_run, detector_run, ssw60, discs):
    folders = {
        "output/demo": demo_run,
        "output/demo_data": data,
        "output/ssw60_laptop": fused_run,
        "output/rtdetr_laptop": detector_run,
        "input/birdsong": data,
        "my_birds": data,
        "ssw60": ssw60,
        "my_boxes": discs,
    }
    for name, source in folders.items():
        shutil.copytree(source, name)
    write_small_configs(
        laptop=SMALL_SCENES[1:],
        photos_laptop=media.SMALL_SIGHT[1:],
        rtdetr_laptop=[*media.SMALL_DETECTOR[1:], "epochs=1", "per_epoch=8"],
    )
    media.save(media.photo(media.COLOURS["booming"]), "feeder/bird.png")
    for name in ("song.wav", "recorders/pond/20240501_053000.wav"):
        write_sound(name, tone(6, 1000))
    for number in range(6):
        write_sound(f"labelled/Turdus merula/{number}.wav", tone(3, 1000 + 10 * number))
        write_sound(f"labelled/Hirundo rustica/{number}.wav", tone(3, 3000 + 10 * number))

    examples = [textwrap.dedent(_doc(each).split("\nExample:\n")[1]) for each in FUNCTIONS]
    with publisher(tmp_path / "publisher"):
        for example in (*examples, *re.findall(r"```python\n(.*?)```", REFERENCE, re.DOTALL)):
            exec(example, {"__name__": "__main__"})
    assert all(Path("output", name, "run.json").is_file() for name in ("mine", "photos", "detector"))
    assert rows_of("birds.csv")[0]["species_code"] == "booming"
    assert rows_of("season/species.csv")[0]["species_code"] == "eurbla"
