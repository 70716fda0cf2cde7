"""An export as a predictor."""

import numpy as np

from .export_folder import FILTERS, Export
from .journal import log
from .mel import MelPictures
from .onnx_session import open_session
from .predictor import Prediction
from .storage import read_arrays

WINDOWS_AT_ONCE = 2  # more only leave the processor's cache


class ExportPredictor:
    def __init__(self, export: Export, threads: int = 0) -> None:
        self.path, self.name, self.species = export.folder, export.name, export.species
        self.rate_hz, self.window_s = export.front_end.rate_hz, export.front_end.window_s
        self.fingerprint, self.terms, self.postprocess = export.fingerprint, export.terms, export.postprocess
        self.networks = export.networks
        self._pictures = MelPictures(export.front_end, read_arrays(export.folder / FILTERS)["filters"])
        self._sessions = [open_session(file, threads) for file in export.network_files]
        log.info(f"{export.name}: {export.networks} x {'int8' if export.int8 else 'float32'} ONNX on the CPU")

    def predict(self, waveforms: np.ndarray) -> Prediction:
        probabilities, embeddings = [], []
        for at in range(0, len(waveforms), WINDOWS_AT_ONCE):
            feed = {"pictures": self._pictures(waveforms[at : at + WINDOWS_AT_ONCE])}
            outputs = [session.run(None, feed) for session in self._sessions[: self.networks]]
            probabilities.append(np.mean([output[0] for output in outputs], axis=0))
            embeddings.append(outputs[0][1])
        return Prediction(np.concatenate(probabilities), np.concatenate(embeddings))
