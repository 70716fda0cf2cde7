"""The `info` and `runs` jobs: show a model's species, training and scores. Neither needs torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..common.logging import log
from ..common.species import Species
from ..common.storage import read_json
from ..errors import UserError, some
from ..models import run_folder
from ..models.base import format_metrics
from ..models.registry import find_model, results_folder
from ..models.run_folder import find_tuning
from ..schema import PURPOSES

HEADLINE = ("row_f1", "macro_auc", "cmap", "fused_top1", "ap", "ap50")
MAX_SPECIES_SHOWN = 80


def describe(model: Path, *, all_species: bool = False) -> str:
    """Return the text of `fieldmark info` for a model."""
    stored = find_model(model)
    about = stored.describe()
    facts = {"model": about.title, **about.facts, "held out": format_metrics(about.held_out)}
    facts["for"] = PURPOSES[stored.task]
    if stored.keeps_results:
        tuning = find_tuning([stored.path], [about.fingerprint])
        facts["evaluate"] = format_metrics(_read_evaluation(stored.path)) or "not run yet"
        facts["tuned"] = format_metrics(vars(tuning.postprocess)) if tuning else ""
    facts["licence"] = about.licence
    facts["fingerprint"] = about.fingerprint
    facts["categories" if stored.task == "detector" else "species"] = _format_species(about.species, all_species)
    return "\n".join(f"{name + ':':<13}{text}" for name, text in facts.items() if text)


def side_by_side(sources: Sequence[Path]) -> str:
    """Return a text table that compares runs and exports. `sources` may also be folders of them."""
    rows: list[tuple[str, ...]] = [("run", "kind", "species", "network", "held out in training", "evaluate")]
    for source in sources:
        source_rows = _table_rows([source])
        rows += source_rows or _table_rows(sorted(source.glob("[!.]*")))
    if len(rows) == 1:
        raise UserError(f"There are no runs in {some(sources)}. `fieldmark demo` makes one.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _table_rows(folders: Sequence[Path]) -> list[tuple[str, ...]]:
    """Return a table row for each folder that holds a model or an unfinished run."""
    rows: list[tuple[str, ...]] = []
    for folder in folders:
        try:
            if results_folder(folder):
                about = find_model(folder).describe()
                metrics = (_format_headline(about.held_out, "top1"), _format_headline(_read_evaluation(folder)))
                rows.append((str(folder), about.kind, str(len(about.species)), about.network, *metrics))
            elif (folder / run_folder.STARTED).exists():
                rows.append((str(folder), "unfinished", "", "", "", ""))
        except UserError as error:
            log.warning(str(error))
    return rows


def _format_headline(metrics: Mapping[str, object], *others: str) -> str:
    return format_metrics({name: value for name, value in metrics.items() if name in (*others, *HEADLINE)})


def _format_species(species: Sequence[Species], show_all: bool) -> str:
    names = (f"{bird} ({bird.common_name})" if bird.common_name not in str(bird) else str(bird) for bird in species)
    return f"{len(species):,}: {some(names, len(species) if show_all else MAX_SPECIES_SHOWN)}"


def _read_evaluation(model: Path) -> dict[str, object]:
    path = model / run_folder.EVALUATION / run_folder.METRICS
    return read_json(path, run_folder.METRICS_FORMAT) if path.is_file() else {}
