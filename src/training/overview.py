"""Plot an overview of the training recordings: the number per species, and a few spectrograms."""

from collections import Counter

import numpy as np

from ..common.plots import Plot, as_text
from ..errors import plural
from ..formats.training_data import read_collection
from ..media.display import draw_spectrogram
from ..schema import Paths

EXAMPLES = 4
EXAMPLE_S = 5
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
        draw_spectrogram(panel, file_of[codes[rank]], 0, EXAMPLE_S)
        panel.label_outer()
    return plot
