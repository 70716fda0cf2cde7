from types import SimpleNamespace

import numpy as np
from tiny_scans import RATE_HZ, ToneModel, song

from fieldmark.corpus.validation import score_first_windows
from fieldmark.media.audio import padded
from fieldmark.models.base import Prediction


class AlwaysSure(ToneModel):
    def predict(self, waveforms):
        return Prediction(np.ones((len(waveforms), 3), np.float32), np.ones((len(waveforms), 4), np.float32))


def test_validation_scores_digital_silence_as_inference_does():
    def item(samples):
        sound = SimpleNamespace(read=lambda start, length: padded(samples.astype(np.float32), length))
        return SimpleNamespace(sound=sound, label=0, also=())

    recordings = [SimpleNamespace(key="loud"), SimpleNamespace(key="silent")]
    held_out = score_first_windows(AlwaysSure(), recordings, [item(song("b")), item(np.zeros(RATE_HZ))])
    assert held_out.scores.values.tolist() == [[1, 1, 1], [0, 0, 0]]
