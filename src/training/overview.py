"""Plot an overview of the training recordings: the number per species, and a few spectrograms."""

from collections import Counter
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from ..common.plots import Plot, as_text
from ..errors import plural
from ..formats.training_data import read_collection
from ..media.audio_file import UnreadableAudio
from ..media.clips import cut_clips
from ..media.numpy_spectrogram import RANGE_DB, sonogram
from ..schema import Paths

EXAMPLES = 4
EXAMPLE_S = 5
RATE_HZ = 24_000
MAX_SPECIES_NAMED = 40


def show_recordings(paths: Paths) -> Plot:
    """Draw the number of recordings of each species, and spectrograms from the commonest species to the rarest.

    Args:
        paths: Where the data is, as `load_paths` returns it.

    Returns:
        A figure, which a notebook shows and `save(path)` writes.

    Example:
        import fieldmark

        fieldmark.show_recordings(fieldmark.load_paths("my_birds")).save("recordings.png")
    """
    collection = read_collection(paths, extra="auto", needs_noise=False)
    files = [(recording.code, recording.path) for recording in collection.recordings if recording.path]
    counts = Counter(code for code, _ in files)
    codes = sorted((species.code for species in collection.species), key=lambda code: -counts[code])
    plot = Plot(12, 5.5)
    grid = plot.add_gridspec(2, EXAMPLES)
    axes = plot.add_subplot(grid[0, :])
    axes.bar(range(len(codes)), [counts[code] for code in codes])
    axes.set(title=f"{plural(len(files), 'recording')} of {len(counts):,} species", ylabel="recordings")
    if len(codes) <= MAX_SPECIES_NAMED:
        axes.set_xticks(range(len(codes)), list(map(as_text, codes)), rotation=90)
    else:
        axes.set(xlabel="species, commonest first")
    file_of = dict(files)
    shown = np.linspace(0, len(counts) - 1, min(EXAMPLES, len(counts))).round().astype(int)
    for column, rank in enumerate(shown):
        panel = plot.add_subplot(grid[1, column])
        panel.set(title=as_text(f"{codes[rank]} ({counts[codes[rank]]:,})"), xlabel="seconds", ylabel="kHz")
        panel.label_outer()
        _draw_start(panel, file_of[codes[rank]])
    return plot


def _draw_start(axes: Axes, file: Path) -> None:
    """Draw the spectrogram of a file's first seconds, or a note if the file cannot be read."""
    try:
        samples = cut_clips(file, [0], EXAMPLE_S, RATE_HZ)[0]
    except UnreadableAudio:
        axes.text(0.5, 0.5, as_text(f"{file.name}\ncannot be read"), ha="center", transform=axes.transAxes)
        return
    decibels, top_hz = sonogram(samples, RATE_HZ)
    extent = (0, EXAMPLE_S, 0, top_hz / 1000)
    axes.imshow(decibels, origin="lower", aspect="auto", cmap="gray_r", vmin=0, vmax=RANGE_DB, extent=extent)
