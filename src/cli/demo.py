"""The `demo` job: train, submit and score on generated audio."""

from ..common.logging import log
from ..formats import cornell, synthetic
from ..models import run_folder
from ..project import load_config, load_paths
from ..run_audio import train_audio
from ..score import score_submission
from ..submit import write_submission


def run_demo(*, overwrite: bool) -> None:
    """Train the demo model unless it exists, write a submission, and log its score and the next steps."""
    paths = load_paths()
    run = paths.output / "demo"
    data = paths.output / synthetic.FOLDER
    if overwrite or not (run / run_folder.MANIFEST).is_file():
        train_audio(load_config("demo"), paths, run, overwrite=overwrite)
    else:
        log.info(f"Using the finished run in {run}. --overwrite trains it again.")
        synthetic.ensure_data(data)
    submission = write_submission([run], data, run / "submission.csv")
    submission.plot().save(run / "submission.png")
    f1 = score_submission(submission.path, data / cornell.SOLUTION)["row_f1"]
    log.info(
        f"\nRow F1 {f1:.3f}, on generated audio, which is far easier than real birds.\n"
        f"  The submission: {submission.path}\n"
        f"  The plots:      {run / run_folder.LEARNING_CURVES} and {run / 'submission.png'}\n"
        "Next, on real data (input/README.md shows the layouts):\n"
        "  your own species:  fieldmark --config finetune --data DIR\n"
        "  Cornell Birdcall:  fieldmark --config resnext50_extra\n"
        "In a checkout, activate .venv first."
    )
