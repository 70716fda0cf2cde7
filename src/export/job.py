"""The `export` job: convert a run to an ONNX model that is fast on a CPU."""

from pathlib import Path

from ..common.logging import log
from ..common.storage import check_folder_free, is_unedited, replacing_folder
from ..errors import UserError
from ..models import export_folder
from ..models.registry import results_folder, task_of
from ..models.run_folder import TUNED, Run, is_tuned, open_run_of, set_aside_stale_tuning
from ..schema import PURPOSES, Config


def export_model(
    model: Path | str,
    out: Path | str,
    *,
    data: Path | None = None,
    int8: bool = True,
    size_px: int | None = None,
    overwrite: bool = False,
) -> dict[str, float]:
    """Write a run as ONNX, which is fast on a CPU and needs no torch.

    Args:
        model: A run of any kind, or a pretrained detector's name or folder.
        out: The export's folder.
        data: A data folder to calibrate and check on. By default, the one that the run trained on.
        int8: Whether to quantise the network. BirdNET-based and audiovisual runs always stay in float32.
        size_px: A detector's input size in pixels. By default, its own.
        overwrite: Whether a finished export in `out` may be replaced.

    Returns:
        How the export's scores differ from the run's.

    Example:
        import fieldmark

        differences = fieldmark.export_model("output/demo", "output/fast", int8=False)
    """
    model = Path(model).expanduser()
    out = Path(out)
    is_pretrained = task_of(model) == "detector" and not results_folder(model)
    run: Run | None = None if is_pretrained else open_run_of(Config, model)
    if size_px and run and run.config.kind != "detector":
        raise UserError(f"--size applies to detectors, and {model} is a run for {PURPOSES[run.config.kind]}.")
    if model.resolve().is_relative_to(out.resolve()):
        raise UserError(f"Writing {out} would replace the run. Choose another --out.")
    check_folder_free(out, export_folder.MANIFEST, overwrite=overwrite)
    with replacing_folder(out, manifest=export_folder.MANIFEST) as draft:
        if run and run.config.kind == "audio":
            from .audio import export_audio

            export = export_audio(run, draft, data, int8=int8)
        elif run and run.config.kind == "audiovisual":
            from .audiovisual import export_audiovisual

            export = export_audiovisual(run, draft, data)
        else:
            from .detector import export_detector

            export = export_detector(run or model, draft, data, int8=int8, size_px=size_px)
        if is_tuned(out, export.fingerprint) and not is_unedited(out, TUNED):
            log.info(f"The weights are the same, so {out / TUNED} still applies and stays")
            (draft / TUNED).unlink(missing_ok=True)
        size_mb = sum(file.stat().st_size for file in draft.rglob("*")) / 1e6
    set_aside_stale_tuning(out, export.fingerprint)
    log.info(f"Wrote {out} ({size_mb:.1f} MB)")
    return export.check
