"""The `apply` job: rescore a finished scan with an adapted model."""

from pathlib import Path

from ..common.logging import log
from ..errors import UserError
from ..models.registry import find_model
from ..scan.adaptation import adapt_scan, undo_adaptation
from ..scan.store import open_store


def apply_model(scan: Path | str, model: Path | str | None) -> None:
    """Rescore a scan with an adapted model, without reading its audio, and rewrite its tables.

    Args:
        scan: The folder that `scan` wrote, with embeddings.
        model: A model adapted from the one that made the scan. None restores the original scores.

    Example:
        import fieldmark

        fieldmark.apply_model("season", "output/adapted")
        fieldmark.apply_model("season", None)
    """
    scan = Path(scan).expanduser()
    with open_store(scan) as store:
        settings = store.read_settings()
    if model is None:
        if settings.adapted is None:
            log.info(f"No adapted model has been applied to {scan}.")
        else:
            undo_adaptation(scan)
        return
    stored = find_model(model)
    if not stored.learnt_from:
        raise UserError(
            f"There is no adapted model at {model}. Make one with `fieldmark adapt`, or revert with --undo."
        )
    adapt_scan(scan, stored.open_audio_model("cpu", 1))
    log.info(f"To go back to {settings.model.name}: fieldmark apply {scan} --undo")
