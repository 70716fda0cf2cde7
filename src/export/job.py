"""The `export` job: a run as a fast model for a CPU."""

from pathlib import Path

from ..common.logging import log
from ..common.storage import check_folder_free, replacing_folder
from ..errors import UserError
from ..models import export_folder
from ..models.run_folder import Run, open_run_of
from ..schema import Config


def export_model(
    model: Path | str, out: Path | str, *, data: Path | None = None, int8: bool = True, overwrite: bool = False
) -> dict[str, float]:
    """Write the run `model` as ONNX into the folder `out`. Returns its differences from the run."""
    model = Path(model).expanduser()
    out = Path(out)
    run: Run = open_run_of(Config, model)
    if run.config.kind == "audiovisual":
        raise UserError(f"{model} is a run for photos and videos. Only audio and detector runs are exported.")
    if model.resolve().is_relative_to(out.resolve()):
        raise UserError(f"Writing {out} would replace the run. Choose another --out.")
    check_folder_free(out, export_folder.MANIFEST, overwrite=overwrite)
    with replacing_folder(out) as draft:
        if run.config.kind == "audio":
            from .audio import export_audio

            export = export_audio(run, draft, data, int8=int8)
        else:
            from .detector import export_detector

            export = export_detector(run, draft, data, int8=int8)
    log.info(f"Wrote {out} ({sum(file.stat().st_size for file in out.iterdir()) / 1e6:.1f} MB)")
    return export.check
