"""Store what release 25d4980 makes of generated data, and pin its interface. Only that release's code can run this.

    mkdir release path && git archive 25d4980 | tar -x -C release && ln -s ../release/src path/fieldmark
    PYTHONPATH=path python tests/release/make_fixtures_25d4980.py /srv/fieldmark-release

The folder must be new, and is removed at the end. Its name stays in the fixtures, as a user's would. Never make the
fixtures again to mend a failing test: they stand for files that users hold.
"""

import contextlib
import csv
import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import release_inputs as inputs
import torch
from fixture_tools import fieldmark, pin_interface, write_archive
from release_inputs import write
from release_interface import plain
from release_stand_in import inaturalist

from fieldmark import backbones, checkpoint, project, schema, train

PUBLIC = {
    "schema": ("AudioConfig FrontEnd Augment Scenes PostProcess AudiovisualConfig Sight DetectorConfig BoxAugment"),
    "project": "load_config load_paths",
    "run_audio": "train_audio",
    "run_audiovisual": "train_audiovisual",
    "run_detector": "train_detector",
    "scan": "scan_audio TableOptions",
    "identify": "identify_media",
    "detect": "detect_birds DetectOptions",
    "evaluate_media": "evaluate_media",
    "augmentation_sheet": "show_augmentations",
    "confidence": "compute_confidence",
    "submit": "write_submission",
    "kernel": "run_kernel",
    "score": "score_submission",
    "evaluate": "evaluate_models",
    "tune": "tune_models",
}
RESULTS = {
    "fieldmark.run_audio.train_audio": "folder config species",
    "fieldmark.run_audiovisual.train_audiovisual": "folder config species",
    "fieldmark.run_detector.train_detector": "folder config species",
    "fieldmark.evaluate_media.evaluate_media": "figures disagreements",
    "fieldmark.confidence.compute_confidence": "curves plot_peaks plot_recording most_uneven",
    "fieldmark.submit.write_submission": "path plot",
}
OWN_CONFIGS = """
# Tiny networks of a user's own.
narrow = FrontEnd(rate_hz=8000, n_fft=512, hop=512, n_mels=32, fmin_hz=100, fmax_hz=4000)
tiny = dict(backbone="test_resnet", pretrained=False, batch_size=8, n_folds=2, workers=0)
tiny_scenes = replace(
    laptop, **tiny, drop_stages=2, neck=32, epochs=6, folds="all", front_end=replace(narrow, scaling="median"),
    scenes=Scenes(per_epoch=160), postprocess=PostProcess(threshold=0.999, neighbour_sum=False),
)
tiny_crops = AudioConfig(**tiny, drop_stages=3, neck=16, epochs=12, learning_rate=0.02, front_end=narrow)
tiny_audiovisual = replace(
    ssw60_laptop, workers=0, frames=2, finetune_epochs=1,
    sight=replace(ssw60_laptop.sight, backbone="test_vit", pretrained=False, size_px=64, epochs=2),
    sound=replace(tiny_scenes, folds=None),
)
tiny_detector = replace(
    rtdetr_laptop, backbone="test_resnet", pretrained=False, frozen_stages=0, size_px=64, width=32, queries=10,
    decoder_layers=1, epochs=2, per_epoch=1000, learning_rate=0.004, workers=0,
    augment=replace(rtdetr_laptop.augment, crop_p=0, colour_p=0),
)
"""
OWN_PARAMS = """
DATA_PATH = "birds"
AUDIO_PATH = ["birds/audio"]
BACKGROUND_PATH = "birds/background"
CACHE_PATH = "decoded"
"""
SELECTION = "--species species.txt --thresholds thresholds.csv --min-score 0.3"


class Killed(Exception):
    pass


def coarsen(network):
    """Round weights to a few levels, so that they compress to a fraction. Their type and layout stay."""
    with torch.no_grad():
        for weights in network.parameters():
            if weights.ndim > 1 and weights.std() > 0:
                step = 2 ** torch.log2(weights.std() / 2).round()
                weights.copy_((weights / step).round() * step + 0.0)


def fit_coarsely(network, *arguments, fit=train.fit, **options):
    history = fit(network, *arguments, **options)
    coarsen(network)
    return history


def build_coarsely(self, build=backbones.Backbone.build):
    """The image model's backbone is frozen, so it never passes through `fit`."""
    network = build(self)
    if self.name == "test_vit":
        coarsen(network)
    return network


def save_and_die(self, modules, optimizer, position, save=checkpoint.Checkpoint.save):
    """In the second fold, two epochs before its end."""
    if self.path.stem == "fold_1" and len(position.history) == 10:
        coarsen(modules)
        save(self, modules, optimizer, position)
        raise Killed


def write_inputs():
    rng = np.random.default_rng(0)
    inputs.write_cornell(Path("birds"), rng)
    inputs.write_drive(Path("drive"), rng)
    inputs.write_ssw60(Path("ssw60"), rng)
    inputs.write_media(Path("media"), rng)
    inputs.write_coco(Path("discs"), "train", 40, rng)
    inputs.write_coco(Path("discs"), "val", 5, rng)
    fieldmark("init")
    for name, addition in (("configs.py", OWN_CONFIGS), ("params.py", OWN_PARAMS)):
        write(name, Path(name).read_text("utf-8") + addition)
    write("sites.csv", "folder,site,time_zone,clock_zone", "pond,Beaver Pond,America/New_York,UTC", "hill,Hill,UTC-5,")
    write("species.txt", "Booming Demobird", "rising")
    write("thresholds.csv", "species_code,threshold", "booming,0.7")
    write("every_species.txt", *inputs.CODES)
    write("lowest_thresholds.csv", "species_code,threshold", *(f"{code},0.01" for code in inputs.CODES))
    write("wanted.txt", "Great Tit")


def make_models():
    fieldmark("train --config tiny_scenes --out audio_run")
    fieldmark("confidence --model audio_run")
    fieldmark("tune --model audio_run")
    (tuning,) = json.loads(Path("audio_run/tuned.json").read_text())["entries"]
    assert tuning["postprocess"]["smoothing"] == 0, "this release smooths a scan's sparse scores wrongly"
    fieldmark("export --model audio_run --out audio_export")
    fieldmark("train --config tiny_audiovisual --data ssw60 --out audiovisual_run")
    fieldmark("train --config tiny_detector --data discs --out detector_run")
    fieldmark("export --model detector_run --out detector_export")
    fieldmark("bundle --model audio_run --out bundle --skip-wheels")
    shutil.rmtree("bundle/wheels")  # the release's own code
    with (
        patch.object(checkpoint, "TRAINING_PER_SAVING", 0),
        patch.object(checkpoint.Checkpoint, "save", save_and_die),
        contextlib.suppress(Killed),
    ):
        fieldmark("train --config tiny_crops --out unfinished_run")
    assert not Path("unfinished_run/run.json").exists()


def make_scans():
    scan = "scan drive --model audio_export --overlap 1 --sites sites.csv"
    fieldmark(f"{scan} {SELECTION} --format all --out scan")
    for number in (1, 2):
        fieldmark(f"{scan} --shard {number}/2 --out shards/{number}")
    shutil.copytree("scan", "every_score")
    fieldmark("tables every_score --species every_species.txt --thresholds lowest_thresholds.csv")
    shutil.copyfile("every_score/detections.csv", "expected/every_score.csv")
    shutil.rmtree("every_score")
    write_verdicts()
    fieldmark("review scan verdicts.csv --out review")
    fieldmark("pseudo-label drive/étang --model audio_run --out pseudo_labels --per-species 1 --min-score 0.5")


def write_verdicts():
    """As the report's page saves them: one species' three best windows are right, and its two worst wrong."""
    with Path("expected/every_score.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["species_code"] == "booming"]
    rows.sort(key=lambda row: float(row["score"]))
    columns = ("file", "start_s", "end_s", "species_code", "score")
    judged = [(row, "wrong") for row in rows[:2]] + [(row, "right") for row in rows[-3:]]
    lines = [",".join(["1", *(row[name] for name in columns), verdict]) for row, verdict in judged]
    write("verdicts.csv", ",".join(["format_version", *columns, "verdict"]), *lines)


def record_results():
    shutil.copytree("unfinished_run", "resumed_run")
    with patch("fieldmark.run_audio.fit", train.fit):
        fieldmark("train --config tiny_crops --out resumed_run")
    shutil.copyfile("resumed_run/history.csv", "expected/resumed_history.csv")
    for model in ("audio_run", "audio_export", "resumed_run"):
        fieldmark(f"submit --model {model} --out expected/{model}_submission.csv --scores expected/{model}_scores.csv")
    shutil.rmtree("resumed_run")
    Path("expected/resumed_run_submission.csv").unlink()  # its scores are too near the threshold to compare
    fieldmark("identify media --model audiovisual_run --out expected/identified.csv")
    fieldmark("evaluate --model audiovisual_run --data media --out evaluation")
    shutil.copyfile("evaluation/metrics.json", "expected/audiovisual_metrics.json")
    shutil.copytree("discs/val", "photos")
    for model in ("detector_run", "detector_export"):
        fieldmark(f"detect photos --model {model} --min-score 0.25 --out detected --overwrite")
        shutil.copyfile("detected/boxes.csv", f"expected/{model}_boxes.csv")
    names = [name for name, value in runpy.run_path("configs.py").items() if isinstance(value, schema.Config)]
    configs = {}
    for name in names:
        changes = ["teacher=audio_run"] if name == "laptop_distilled" else []
        config = project.load_config(name, changes)
        configs[name] = {"changes": changes, "kind": config.kind, "fields": plain(config)}
    write("expected/settings.json", json.dumps({"configs": configs, "paths": plain(project.load_paths())}))


def main(folder):
    folder.mkdir()
    with contextlib.chdir(folder), contextlib.ExitStack() as patches:
        patches.enter_context(patch("torch.cpu._is_avx512_bf16_supported", return_value=False))
        patches.enter_context(patch.object(backbones.Backbone, "build", build_coarsely))
        for module in ("run_audio", "run_audiovisual", "run_detector"):
            patches.enter_context(patch(f"fieldmark.{module}.fit", fit_coarsely))
        Path("expected").mkdir()
        write_inputs()
        make_models()
        make_scans()
        with inaturalist():
            fieldmark("download wanted.txt --source inaturalist --per-species 2 --out download")
        record_results()
        write_archive("25d4980", without=("decoded", "ssw60", "evaluation"))
    shutil.rmtree(folder)
    pin_interface("25d4980", PUBLIC, RESULTS)


if __name__ == "__main__":
    os.environ |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    main(Path(sys.argv[1]).absolute())
