"""A competition in BirdCLEF's layout, of generated audio, and the `birdclef` config in miniature."""

import shutil
from pathlib import Path

from helpers import RATE_HZ, ROOT, chorus, rows_of, write, write_sound

from fieldmark.formats.synthetic import VOICES

CODES = list(VOICES)
SMALL_BIRDCLEF = """
from dataclasses import replace
from fieldmark import FrontEnd, Scenes, load_config
from fieldmark.project import shipped
import runpy

birdclef = replace(
    runpy.run_path(str(shipped("configs.py")))["birdclef"],
    backbone="test_resnet", pretrained=False, drop_stages=1, neck=16, epochs=1, batch_size=8, n_folds=2,
    precision="fp32",
    front_end=FrontEnd(rate_hz=16_000, n_fft=512, hop=1024, n_mels=32, fmax_hz=8_000, scaling="median"),
    scenes=Scenes(per_epoch=16),
)
"""


def write_configs(more=""):
    write("configs.py", SMALL_BIRDCLEF + more)


def example_in(page, containing):
    """Return the block of Python in a page of the docs that has these words."""
    blocks = (part.partition("```")[0] for part in (ROOT / "docs" / page).read_text("utf-8").split("```python\n")[1:])
    return next(block for block in blocks if containing in block)


def write_competition(demo_data, folder="clef", codes=CODES[:4], each=4, first=0):
    folder = Path(folder)
    rows = []
    for row in rows_of(demo_data / "train.csv"):
        code, number = row["ebird_code"], int(row["filename"][-5])
        if code in codes and first <= number < first + each:
            name = f"{code}/XC{CODES.index(code)}{number}.flac"
            (folder / "train_audio" / code).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(demo_data / "audio" / code / f"{code}{number}.flac", folder / "train_audio" / name)
            rows.append(f"{code},{name},Avis {code},{number},by {number}\n")
    write(folder / "train.csv", "primary_label,filename,scientific_name,rating,author\n" + "".join(rows))
    write(folder / "sample_submission.csv", f"row_id,{','.join(codes)}\nx_5{',0' * len(codes)}\n")
    labels = []
    for site in range(4):
        singers = [(site + window * (site + 1) + window // 2) % 4 for window in range(6)]
        name = f"BC2026_Train_000{site}_S0{site // 2}_20250101_00000{site}.flac"
        write_sound(folder / "train_soundscapes" / name, chorus(singers), RATE_HZ)
        labels += [f"{name},{5 * row},{5 * row + 5},{CODES[singer]}\n" for row, singer in enumerate(singers)]
    write(folder / "train_soundscapes_labels.csv", "filename,start,end,primary_label\n" + "".join(labels))
    write_sound(folder / "test_soundscapes/x.flac", chorus((0, 1, 2, 3, 0, 1)), RATE_HZ)
    return folder
