"""A folder of clips for each class, named as for BirdNET-Analyzer, and the clips that `review` wrote."""

from dataclasses import dataclass
from pathlib import Path

from ..common.file_search import HIDDEN_FOLDERS
from ..common.species import Species, folded, from_label, is_unnamed
from ..common.storage import read_json
from ..media.audio import find_audio
from .clip_folders import NAMES, REVIEW_FORMAT, REVIEW_MANIFEST, REVIEW_TABLE
from .tables import read_table

NO_BIRD = ("other", "silence", "noise", "background", "nocall")
NEGATIVE = "-"
SEPARATOR = ","


@dataclass(frozen=True)
class Classes:
    """What a clip holds and lacks. If it is `complete`, it also lacks every class that is not `present`."""

    present: tuple[Species, ...] = ()
    absent: tuple[Species, ...] = ()
    complete: bool = True


@dataclass(frozen=True)
class Clip:
    """`source` names the recording that it was cut from, where that is known."""

    path: Path
    classes: Classes
    source: str = ""


def classes_of_folder(name: str) -> Classes:
    """`x` holds x, `x,y` both, `Noise` and its like no bird. `-x` lacks x, and says nothing of other classes."""
    labels = [label.strip() for label in name.split(SEPARATOR)]
    absent = [label.removeprefix(NEGATIVE).strip() for label in labels if label.startswith(NEGATIVE)]
    named = [label for label in labels if not is_unnamed(label) and not label.startswith(NEGATIVE)]
    return Classes(
        present=tuple(from_label(label) for label in named if folded(label) not in NO_BIRD),
        absent=tuple(from_label(label) for label in absent if label and folded(label) not in NO_BIRD),
        complete=bool(named) and not any(label and is_unnamed(label) for label in labels),
    )


def read_class_folders(folder: Path) -> list[Clip]:
    """The clips at any depth of each folder in `folder`."""
    inside = [each for each in sorted(folder.iterdir()) if each.is_dir() and not each.name.startswith(HIDDEN_FOLDERS)]
    return [Clip(path, classes_of_folder(each.name)) for each in inside for path in find_audio(each)]


def is_review(folder: Path) -> bool:
    return (folder / REVIEW_MANIFEST).is_file()


def read_review_clips(folder: Path) -> list[Clip]:
    """A verdict on one species says nothing of the others in its clip."""
    read_json(folder / REVIEW_MANIFEST, REVIEW_FORMAT)
    table = read_table(folder / REVIEW_TABLE, *NAMES[:2], "verdict")
    names = zip(table.filled("species_code"), *map(table.optional, NAMES[2:]), strict=True)
    rows = zip(table.filled("clip"), names, table.filled("verdict"), table.optional("file"), strict=True)
    clips = []
    for row, (clip, species, verdict, source) in enumerate(rows):
        if folded(verdict) == "right":
            classes = Classes(present=(Species(*species),), complete=False)
        elif folded(verdict) == "wrong":
            classes = Classes(absent=(Species(*species),), complete=False)
        else:
            raise table.error(row, f"the verdict '{verdict}' is neither right nor wrong")
        clips.append(Clip(folder / clip, classes, source))
    return clips
