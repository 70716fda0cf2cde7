"""The `apply` job: an adapted model's scores for a finished scan."""

from pathlib import Path

from ..common.logging import log
from ..errors import UserError
from ..models.registry import find_model
from ..scan.adaptation import adapt_scan, undo_adaptation
from ..scan.store import open_store


def apply_model(scan: Path | str, model: Path | str | None) -> None:
    """Give a scan the scores of an adapted model, without its audio, and write its tables again.

    Args:
        scan: The folder that `scan` wrote, with embeddings.
        model: A model that was adapted from the scan's own. None undoes an earlier one.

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
        raise UserError(f"{model} is no adapted model. `fieldmark adapt` makes one, and --undo goes back to the base.")
    adapt_scan(scan, stored.open_audio_model("cpu", 1))
    log.info(f"To go back to {settings.model.name}: fieldmark apply {scan} --undo")
