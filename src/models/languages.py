"""Common names in other languages, and the groups of species, from the label files of either BirdNET."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from ..common.logging import log
from ..common.species import Species, match
from ..errors import UserError, did_you_mean
from ..formats.species_list import read_label_table, read_text_labels, species_in
from ..formats.tables import Table, has_columns
from .birdnet import ZIP_MEMBERS
from .download import fetch, is_cached, unpacked
from .pretrained import BIRDNET_2, BIRDNET_2_ZIP, BIRDNET_3, BIRDNET_3_LABELS, PUBLISHED
from .registry import companions_of

COLUMN_PREFIX = "common_name_"
WAY_OUT = "Or leave --language out."
CODES = {
    "afrikaans": "af", "arabic": "ar", "bulgarian": "bg", "catalan": "ca", "chinese": "zh", "croatian": "hr",
    "czech": "cs", "danish": "da", "dutch": "nl", "english": "en", "estonian": "et", "finnish": "fi", "french": "fr",
    "german": "de", "greek": "el", "hebrew": "he", "hungarian": "hu", "icelandic": "is", "indonesian": "id",
    "italian": "it", "japanese": "ja", "korean": "ko", "latvian": "lv", "lithuanian": "lt", "malayalam": "ml",
    "norwegian": "no", "persian": "fa", "polish": "pl", "portuguese": "pt", "romanian": "ro", "russian": "ru",
    "serbian": "sr", "slovak": "sk", "slovenian": "sl", "spanish": "es", "swedish": "sv", "thai": "th",
    "turkish": "tr", "ukrainian": "uk", "welsh": "cy",
}  # fmt: skip
OTHER_CODES = {"en": "en_us", "en_gb": "en_uk", "nb": "no"}

# For each language's code, a way to read its species and their names. A name may be empty.
Languages = Mapping[str, Callable[[], tuple[Sequence[Species], Sequence[str]]]]


def common_names(species: Sequence[Species], language: str, source: str = "") -> tuple[str, ...]:
    """Each species' name in `language`, or its own common name if there is none.

    They come from the labels of the model `source`; if those lack the language, from cached or fetched ones.
    """
    typed = _plain(language)
    code = CODES.get(typed, typed)
    if code == "en" and all(each.common_name for each in species):
        return tuple(each.common_name for each in species)
    offered: set[str] = set()
    for languages in _label_sets(source, may_fetch=code.partition("_")[0] in CODES.values()):
        if found := _nearest(code, languages):
            listed, names = languages[found]()
            chosen = ["" if at is None else names[at] for at in match(species, listed)]
            if species and not any(chosen):
                log.warning(f"the labels for '{language}' name none of these species, so their names stay as they are")
            return tuple(name or each.common_name for name, each in zip(chosen, species, strict=True))
        offered.update(languages)
    near = [*offered, *(name for name, short in CODES.items() if not offered or _nearest(short, offered))]
    listing = f"There are: {', '.join(sorted(offered))}." if offered else "Give a code such as de, fr or pt_BR."
    raise UserError(f"There are no common names in the language '{language}'.{did_you_mean(typed, near)} {listing}")


def taxon_groups(source: str) -> dict[str, str]:
    """Return the group of each species, such as Aves, by its code. It is empty unless the model's labels have them."""
    own = companions_of(source)
    path = own.labels
    if not path and own.published == BIRDNET_3:
        (path,) = fetch([BIRDNET_3_LABELS], f"{PUBLISHED[BIRDNET_3].title}'s table of names")
    if not path or not has_columns(path, "scientific_name", "taxon_group"):
        return {}
    table = read_label_table(path)
    return {each.code: group for each, group in zip(species_in(table), table.optional("taxon_group"), strict=True)}


def _plain(language: str) -> str:
    return language.strip().lower().replace("-", "_")


def _nearest(code: str, offered: Languages | set[str]) -> str | None:
    """The code itself; else its language without the region, or with the first region that there is."""
    bare = code.partition("_")[0]
    regional = sorted(each for each in offered if each.startswith(f"{bare}_"))
    choices = (code, OTHER_CODES.get(code), bare, OTHER_CODES.get(bare), *regional)
    return next((each for each in choices if each in offered), None)


def _label_sets(source: str, *, may_fetch: bool) -> Iterator[Languages]:
    """The model's own first, and one that must be fetched last."""
    own = companions_of(source)
    if own.labels and has_columns(own.labels, "scientific_name"):
        yield _in_table(own.labels)
    elif own.folder:
        yield _in_folder(own.folder)
    downloads = [BIRDNET_2_ZIP, BIRDNET_3_LABELS] if own.published == BIRDNET_2 else [BIRDNET_3_LABELS, BIRDNET_2_ZIP]
    chosen = [each for each in downloads if is_cached(each)]
    if may_fetch and BIRDNET_3_LABELS not in chosen:
        chosen.append(BIRDNET_3_LABELS)
    for download in chosen:
        if download == BIRDNET_2_ZIP:
            yield _in_folder(unpacked(fetch([download], PUBLISHED[BIRDNET_2].title)[0], ZIP_MEMBERS))
        else:
            yield _in_table(fetch([download], f"{PUBLISHED[BIRDNET_3].title}'s table of names", WAY_OUT)[0])


def _in_table(path: Path) -> Languages:
    table = read_label_table(path)
    titles = {_plain(title.removeprefix(COLUMN_PREFIX)): title for title in table.header if COLUMN_PREFIX in title}
    titles = {"en_us": "common_name", **titles}
    return {code: partial(_read_column, table, title) for code, title in titles.items()}


def _read_column(table: Table, title: str) -> tuple[Sequence[Species], Sequence[str]]:
    return species_in(table), table.optional(title)


def _in_folder(folder: Path) -> Languages:
    """`labels/de.txt` in Zenodo's zip, and `labels/..._Labels_de.txt` in BirdNET-Analyzer."""
    files = {_plain(file.stem.rpartition("_Labels_")[2]): file for file in folder.glob("labels/[!.]*.txt")}
    return {code: partial(_read_file, file, files.get("en_us")) for code, file in files.items()}


def _read_file(path: Path, english: Path | None) -> tuple[Sequence[Species], Sequence[str]]:
    """The species have their English names, by which other lists may know them."""
    translated = read_text_labels(path)
    known = {each.scientific_name: each for each in read_text_labels(english)} if english else {}
    listed = [known.get(each.scientific_name, each) for each in translated]
    return listed, [each.common_name for each in translated]
