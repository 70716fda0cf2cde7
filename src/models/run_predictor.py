"""The predictor for an audio run, which applies its front end and averages its folds' networks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..common.hardware import Hardware
from ..common.logging import log
from ..media.spectrogram import Spectrogram
from ..model_zoo import build_network, load_into, read_weights
from .base import Prediction, Predictor
from .run_folder import Run, check_weights


class RunPredictor(Predictor):
    def __init__(self, run: Run, hardware: Hardware, networks: Sequence[Any]) -> None:
        self.path = run.folder
        self.name = run.name
        self.species = run.species
        self.rate_hz = run.config.front_end.rate_hz
        self.window_s = run.config.front_end.window_s
        self.fingerprint = run.fingerprint
        self.licence = run.terms
        self.postprocess = run.config.postprocess
        self.networks = len(networks)
        self.modules = networks
        self.rows = networks[0].rows
        self.batch_size = hardware.batch_size(self.window_s)
        self._hardware = hardware
        front_end = torch.nn.Identity() if run.config.is_birdnet else Spectrogram(run.config.front_end)
        self._front_end = front_end.to(hardware.device)

    @classmethod
    def load(cls, run: Run, hardware: Hardware, folds: Iterable[int | None]) -> "RunPredictor":
        check_weights(run)
        networks = []
        for fold in folds:
            network = build_network(run.config, len(run.species))
            load_into(network, read_weights(run.weights(fold)), run.weights(fold), run.config.backbone)
            networks.append(network.on(hardware.device).eval())
        log.info(f"{run.name}: {len(networks)} x {run.config.backbone} on {hardware}")
        return cls(run, hardware, networks)

    @torch.no_grad()
    def predict(self, waveforms: np.ndarray) -> Prediction:
        with self._hardware.exclusive():
            return self._predict(waveforms)

    def _predict(self, waveforms: np.ndarray) -> Prediction:
        inputs = self._front_end(torch.from_numpy(waveforms).to(self._hardware.device))
        with self._hardware.autocast():
            outputs = [
                (network.with_rows if self.rows else network)(inputs) for network in self.modules[: self.networks]
            ]

        def mean_probabilities(part: int) -> np.ndarray:
            return torch.stack([output[part].float().sigmoid() for output in outputs]).mean(dim=0).cpu().numpy()

        # Each fold has its own embedding space, so embeddings cannot be averaged. Use the first fold's.
        embeddings = outputs[0][1].float().cpu().numpy()
        return Prediction(mean_probabilities(0), embeddings, rows=mean_probabilities(2) if self.rows else None)
