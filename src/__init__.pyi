# The public names. `__init__.py` reads this file, and imports each name when it is first used.
from . import evaluate_media
from .adapt.applying import apply_model
from .adapt.job import adapt_model
from .adapt.search import search_scan
from .augmentation_sheet import show_augmentations
from .bundle import write_bundle
from .confidence import compute_confidence
from .detect import DetectOptions, detect_birds
from .error_analysis import analyse_errors
from .errors import UserError
from .evaluate import evaluate_models
from .export.job import export_model
from .identify import identify_media
from .kaggle_training import train_on_kaggle
from .kernel import check_settings, find_competition, run_kernel, score_test_set
from .project import load_config, load_paths
from .review.best_clips import write_clips
from .review.client_report import write_client_report
from .review.result_import import import_results
from .run_audio import train_audio
from .run_audiovisual import train_audiovisual
from .run_detector import train_detector
from .scan import TableOptions, scan_audio
from .schema import (
    AudioConfig,
    AudiovisualConfig,
    Augment,
    BoxAugment,
    DetectorConfig,
    FrontEnd,
    PostProcess,
    Scenes,
    Sight,
    Soundscapes,
)
from .score import score_submission
from .submit import write_submission
from .training.overview import show_recordings
from .tune import tune_models

__all__ = [
    "AudioConfig",
    "AudiovisualConfig",
    "Augment",
    "BoxAugment",
    "DetectOptions",
    "DetectorConfig",
    "FrontEnd",
    "PostProcess",
    "Scenes",
    "Sight",
    "Soundscapes",
    "TableOptions",
    "UserError",
    "adapt_model",
    "analyse_errors",
    "apply_model",
    "check_settings",
    "compute_confidence",
    "detect_birds",
    "evaluate_media",
    "evaluate_models",
    "export_model",
    "find_competition",
    "identify_media",
    "import_results",
    "load_config",
    "load_paths",
    "run_kernel",
    "scan_audio",
    "score_submission",
    "score_test_set",
    "search_scan",
    "show_augmentations",
    "show_recordings",
    "train_audio",
    "train_audiovisual",
    "train_detector",
    "train_on_kaggle",
    "tune_models",
    "write_bundle",
    "write_client_report",
    "write_clips",
    "write_submission",
]
