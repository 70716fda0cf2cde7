"""The `info` and `runs` jobs: what models know, how they were trained and how they scored. Neither needs torch."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from . import birdnet, run_folder
from .errors import UserError, some
from .export_folder import is_export, open_export
from .journal import log
from .schema import AudioConfig, AudiovisualConfig, Config, DetectorConfig
from .settings import differences
from .species import Species
from .storage import read_json
from .tuning import find_tuning

HEADLINE = ("row_f1", "cmap", "fused_top1", "ap", "ap50")
MOST_SPECIES_SHOWN = 80


def describe(model: Path, *, all_species: bool = False) -> str:
    facts = _facts(model.expanduser(), all_species)
    return "\n".join(f"{name + ':':<13}{text}" for name, text in facts if text)


def side_by_side(sources: Sequence[Path]) -> str:
    """`sources` are runs and exports, or folders of them."""
    folders = [each for source in sources for each in ([source] if _is_model(source) else sorted(source.glob("[!.]*")))]
    rows: list[tuple[str, ...]] = [("run", "kind", "species", "network", "held out in training", "evaluate")]
    for folder in filter(_is_model, folders):
        try:
            rows.append((str(folder), *_summary(folder)))
        except UserError as error:
            log.warning(str(error))
    if len(rows) == 1:
        raise UserError(f"There are no runs in {some(sources)}. `fieldmark demo` makes one.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _is_model(folder: Path) -> bool:
    return run_folder.is_ours(folder) or (folder / run_folder.STARTED).exists()


def _summary(folder: Path) -> tuple[str, ...]:
    if not run_folder.is_ours(folder):
        return "unfinished", "", "", "", ""
    measured = _figures({name: value for name, value in _evaluation(folder).items() if name in HEADLINE})
    if is_export(folder):
        export = open_export(folder)
        return f"{export.kind} export", str(len(export.species)), "int8" if export.int8 else "float32", "", measured
    run = run_folder.open_run_of(Config, folder)
    held_out = {name: value for name, value in (run.metrics or {}).items() if name in ("top1", *HEADLINE)}
    return run.config.kind, str(len(run.species)), _network(run.config), _figures(held_out), measured


def _facts(model: Path, all_species: bool) -> Iterator[tuple[str, str]]:
    if file := birdnet.find_model(model):
        known = birdnet.BirdNet(file)
        yield from (("model", known.name), ("species", _species(known.species, all_species)), ("terms", known.terms))
        return
    if is_export(model):
        export = open_export(model)
        yield "model", f"{export.name}, exported as {export.networks} x {'int8' if export.int8 else 'float32'} ONNX"
        yield "against run", _figures(export.check)
        kind, species, terms, fingerprint = export.kind, export.species, export.terms, export.fingerprint
    else:
        run = run_folder.open_run_of(Config, model)
        yield "model", f"{run.name}, {len(run.folds)} x {_network(run.config)}"
        yield "trained on", "; ".join([*run.trained_on, *([str(run.paths.data)] if run.paths else []), *run.notes])
        yield "pretrained", "; ".join(run.pretrained_weights)
        yield "changed", differences(run.config)
        yield "held out", _figures(run.metrics or {})
        kind, species, terms, fingerprint = run.config.kind, run.species, run.terms, run.fingerprint  # type: ignore[assignment]
    tuning = find_tuning([model], [fingerprint])
    yield "for", run_folder.FOR[kind]
    yield "evaluate", _figures(_evaluation(model)) or "not run yet"
    yield "tuned", _figures(vars(tuning.postprocess)) if tuning else ""
    yield "terms", terms
    yield "fingerprint", fingerprint
    yield "categories" if kind == "detector" else "species", _species(species, all_species)


def _network(config: Config) -> str:
    if isinstance(config, AudiovisualConfig):
        return config.sight.backbone + (f" and {config.sound.backbone}" if config.sound else "")
    if isinstance(config, DetectorConfig):
        return config.weights or f"RT-DETR on {config.backbone}"
    assert isinstance(config, AudioConfig)
    return config.backbone


def _species(species: Sequence[Species], every: bool) -> str:
    names = (f"{each} ({each.common_name})" if each.common_name not in str(each) else str(each) for each in species)
    return f"{len(species):,}: {some(names, len(species) if every else MOST_SPECIES_SHOWN)}"


def _evaluation(model: Path) -> dict[str, object]:
    path = model / run_folder.EVALUATION / run_folder.FIGURES
    return read_json(path) if path.is_file() else {}


def _figures(values: Mapping[str, object]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in values.items() if isinstance(value, float))
