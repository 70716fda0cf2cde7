"""The `info` and `runs` jobs: show a model's species, training and scores. Neither needs torch."""

from collections.abc import Sequence
from pathlib import Path

from ..common.logging import log
from ..common.species import Species
from ..common.storage import read_json
from ..errors import UserError, some
from ..models import run_folder
from ..models.base import Description, format_metrics
from ..models.registry import find_model, results_folder
from ..models.run_folder import find_tuning
from ..schema import PURPOSES

MAX_FIELDS_SHOWN = 8
HEADLINE = ("row_f1", "macro_auc", "cmap", "fused_top1", "ap", "ap50")
MAX_SPECIES_SHOWN = 80


def describe(model: Path, *, all_species: bool = False) -> str:
    """Return the text of `fieldmark info` for a model or a scan."""
    if (model / "scan.sqlite").is_file():
        from ..scan.tables import describe_scan  # slow to import

        return describe_scan(model)
    stored = find_model(model)
    about = stored.describe()
    facts = {"model": about.title, **about.facts, "held out": "  ".join(about.held_out.values())}
    facts["judge by"] = about.judged_by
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
    models: dict[Path, Description | None] = {}
    for source in sources:
        models |= _describe_all([source]) or _describe_all(sorted(source.glob("[!.]*")))
    if not models:
        raise UserError(f"There are no runs in {some(sources)}. `fieldmark demo` makes one.")
    rows = [("run", "kind", "species", "network", "held out in training", "evaluate", "differs in")]
    for folder, about in models.items():
        if about is None:
            rows.append((str(folder), "unfinished", "", "", "", "", ""))
            continue
        names = (
            [about.judged_by] if about.judged_by else [name for name in about.held_out if name in (*HEADLINE, "top1")]
        )
        held_out = "  ".join(about.held_out[name] for name in names)
        evaluated = format_metrics(
            {name: value for name, value in _read_evaluation(folder).items() if name in HEADLINE}
        )
        peers = [other for other in models.values() if other and other.kind == about.kind]
        rows.append(
            (
                str(folder),
                about.kind,
                str(len(about.species)),
                about.network,
                held_out,
                evaluated,
                _differences(about, peers),
            )
        )
    return format_table(rows)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align rows of text in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _describe_all(folders: Sequence[Path]) -> dict[Path, Description | None]:
    """Describe each of the folders that holds a model. An unfinished run gets None."""
    models: dict[Path, Description | None] = {}
    for folder in folders:
        try:
            if results_folder(folder):
                models[folder] = find_model(folder).describe()
            elif (folder / run_folder.STARTED).exists():
                models[folder] = None
        except UserError as error:
            log.warning(str(error))
    return models


def _differences(run: Description, peers: Sequence[Description]) -> str:
    """List the settings in which a run differs from its peers, starting with those of the most similar peer."""
    sharing = {name: sum(peer.settings.get(name) == value for peer in peers) for name, value in run.settings.items()}
    others = [peer for peer in peers if peer is not run]
    nearest = max(
        others, key=lambda peer: sum(peer.settings.get(name) == run.settings[name] for name in sharing), default=run
    )
    names = [name for name, count in sharing.items() if count < len(peers) and name != "backbone"]
    names.sort(key=lambda name: (nearest.settings.get(name) == run.settings[name], sharing[name]))
    return some((f"{name}={run.settings[name]}".replace(", ", ",") for name in names), MAX_FIELDS_SHOWN)


def _format_species(species: Sequence[Species], show_all: bool) -> str:
    names = (f"{bird} ({bird.common_name})" if bird.common_name not in str(bird) else str(bird) for bird in species)
    return f"{len(species):,}: {some(names, len(species) if show_all else MAX_SPECIES_SHOWN)}"


def _read_evaluation(model: Path) -> dict[str, object]:
    path = model / run_folder.EVALUATION / run_folder.METRICS
    return read_json(path, run_folder.METRICS_FORMAT) if path.is_file() else {}
