"""Look up species' common names in other languages, and their taxon groups, in BirdNET's label files."""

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

# Maps each language code to a function that reads the species and their names. A name may be empty.
Languages = Mapping[str, Callable[[], tuple[Sequence[Species], Sequence[str]]]]


def common_names(species: Sequence[Species], language: str, source: str = "") -> tuple[str, ...]:
    """Return each species' name in `language`, or its current common name if there is no translation.

    The names come from the labels of the model `source`, or from cached or fetched labels if those lack the language.
    """
    typed = _normalise_language(language)
    code = CODES.get(typed, typed)
    if code == "en" and all(taxon.common_name for taxon in species):
        return tuple(taxon.common_name for taxon in species)
    offered: set[str] = set()
    for languages in _label_sets(source, may_fetch=code.partition("_")[0] in CODES.values()):
        if closest := _closest_language(code, languages):
            listed, names = languages[closest]()
            chosen = ["" if index is None else names[index] for index in match(species, listed)]
            if species and not any(chosen):
                log.warning(f"the labels for '{language}' list none of these species, so their names stay as they are")
            return tuple(name or taxon.common_name for name, taxon in zip(chosen, species, strict=True))
        offered.update(languages)
    options = [*offered, *(name for name, short in CODES.items() if not offered or _closest_language(short, offered))]
    listing = f"There are: {', '.join(sorted(offered))}." if offered else "Give a code such as de, fr or pt_BR."
    raise UserError(f"There are no common names in the language '{language}'.{did_you_mean(typed, options)} {listing}")


def taxon_groups(source: str) -> dict[str, str]:
    """Map each species code to its taxon group, such as Aves. The result is empty if the labels have no groups."""
    companions = companions_of(source)
    path = companions.labels
    if not path and companions.published == BIRDNET_3:
        (path,) = fetch([BIRDNET_3_LABELS], f"{PUBLISHED[BIRDNET_3].title}'s table of names")
    if not path or not has_columns(path, "scientific_name", "taxon_group"):
        return {}
    table = read_label_table(path)
    return {taxon.code: group for taxon, group in zip(species_in(table), table.optional("taxon_group"), strict=True)}


def _normalise_language(language: str) -> str:
    return language.strip().lower().replace("-", "_")


def _closest_language(code: str, offered: Languages | set[str]) -> str | None:
    """Return the best offered match for `code`: itself, its language without a region, or its first regional form."""
    bare = code.partition("_")[0]
    regional = sorted(choice for choice in offered if choice.startswith(f"{bare}_"))
    choices = (code, OTHER_CODES.get(code), bare, OTHER_CODES.get(bare), *regional)
    return next((choice for choice in choices if choice in offered), None)


def _label_sets(source: str, *, may_fetch: bool) -> Iterator[Languages]:
    """Yield each label source's languages: the model's own first, then cached ones, then one to be downloaded."""
    companions = companions_of(source)
    if companions.labels and has_columns(companions.labels, "scientific_name"):
        yield _languages_in_table(companions.labels)
    elif companions.folder:
        yield _languages_in_folder(companions.folder)
    downloads = (
        [BIRDNET_2_ZIP, BIRDNET_3_LABELS] if companions.published == BIRDNET_2 else [BIRDNET_3_LABELS, BIRDNET_2_ZIP]
    )
    chosen = [download for download in downloads if is_cached(download)]
    if may_fetch and BIRDNET_3_LABELS not in chosen:
        chosen.append(BIRDNET_3_LABELS)
    for download in chosen:
        if download == BIRDNET_2_ZIP:
            yield _languages_in_folder(unpacked(fetch([download], PUBLISHED[BIRDNET_2].title)[0], ZIP_MEMBERS))
        else:
            yield _languages_in_table(fetch([download], f"{PUBLISHED[BIRDNET_3].title}'s table of names", WAY_OUT)[0])


def _languages_in_table(path: Path) -> Languages:
    table = read_label_table(path)
    titles = {
        _normalise_language(title.removeprefix(COLUMN_PREFIX)): title
        for title in table.header
        if COLUMN_PREFIX in title
    }
    titles = {"en_us": "common_name", **titles}
    return {code: partial(_read_column, table, title) for code, title in titles.items()}


def _read_column(table: Table, title: str) -> tuple[Sequence[Species], Sequence[str]]:
    return species_in(table), table.optional(title)


def _languages_in_folder(folder: Path) -> Languages:
    """Find each language's file: `labels/de.txt` in Zenodo's zip, or `labels/..._Labels_de.txt` in BirdNET-Analyzer."""
    files = {_normalise_language(file.stem.rpartition("_Labels_")[2]): file for file in folder.glob("labels/[!.]*.txt")}
    return {code: partial(_read_file, file, files.get("en_us")) for code, file in files.items()}


def _read_file(path: Path, english: Path | None) -> tuple[Sequence[Species], Sequence[str]]:
    """Return the species in a labels file and their translated names. The species keep English names, for matching."""
    translated = read_text_labels(path)
    known = {taxon.scientific_name: taxon for taxon in read_text_labels(english)} if english else {}
    listed = [known.get(taxon.scientific_name, taxon) for taxon in translated]
    return listed, [taxon.common_name for taxon in translated]
