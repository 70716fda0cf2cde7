"""Cards: images that summarise one file's identification with its best frames, spectrogram and scores over time."""

from typing import Any

import numpy as np

from ..common.plots import Plot, as_text
from ..media.numpy_spectrogram import RANGE_DB, sonogram
from .identifier import BEST_FRAMES, SURE, Identification, Identifier

SPECIES_DRAWN = 3


def draw_card(title: str, identification: Identification, identifier: Identifier, sure: float = SURE) -> Plot:
    """Draw one file's best frames, spectrogram, scores over time and top species as a figure."""
    best = identification.ranking[:SPECIES_DRAWN]
    names = [as_text(identifier.name_of(column)) for column in best]
    card = Plot(11, 5.6)
    notes = "".join(f"; {note}" for note in identification.notes)
    answer = as_text(f"{title}: {identifier.answer(identification, sure)}")
    card.suptitle(f"{answer}\nby {identification.decided_by}{as_text(notes)}")
    timed = identification.windows is not None or len(identification.frame_scores) > 1
    top: list[Any] = [f"frame{index}" for index in range(BEST_FRAMES)] + ["sound"] * 2
    panels = card.subplot_mosaic([top, ["time", "time", "time", "bars", "bars"]] if timed else [["frame0", "bars"]])
    for name, axes in panels.items():
        axes.set_axis_on() if name in ("time", "bars") else axes.set_axis_off()
    for index, (at_s, frame) in enumerate(identification.best_frames):
        panels[f"frame{index}"].imshow(frame)
        panels[f"frame{index}"].set_title(f"{at_s:.1f} s" if timed else "", fontsize=9)

    if (audio_scores := identification.windows) and (audio_model := identifier.audio_model):
        levels, top_hz = sonogram(audio_scores.best_waveform, audio_model.rate_hz)
        extent = (audio_scores.best_start_s, audio_scores.best_start_s + audio_model.window_s, 0, top_hz / 1000)
        panels["sound"].imshow(levels, "magma", vmin=0, vmax=RANGE_DB, origin="lower", aspect="auto", extent=extent)
        panels["sound"].set(xlabel="s", ylabel="kHz")
        panels["sound"].set_axis_on()
        edges = np.arange(audio_scores.windows + 1) * audio_model.window_s
        for colour, column in enumerate(best):
            entries = audio_scores.scores[audio_scores.scores["species"] == identifier.audio_columns[column]]
            curve = np.zeros(audio_scores.windows)
            curve[entries["window"]] = entries["score"]
            panels["time"].stairs(curve, edges, baseline=None, color=f"C{colour}", linestyle="--")
    if timed:
        for colour, (column, name) in enumerate(zip(best, names, strict=True)):
            points = identification.frame_scores
            panels["time"].plot(
                [at_s for at_s, _ in points], [scores[column] for _, scores in points], f"C{colour}o-", label=name
            )
        panels["time"].set(ylim=(-0.03, 1.03), xlabel="s", title="image model (dots) and audio model (dashes)")
        if best:
            panels["time"].legend(fontsize=8)

    sides = {
        "image": ("0.75", identification.image),
        "audio": ("0.45", identification.audio),
        "fused": ("#2b6c55", identification.fused),
    }
    for place, (side, (shade, values)) in enumerate(sides.items()):
        if values is not None:
            panels["bars"].barh(np.arange(len(best)) + (place - 1) / 4, values[best], 0.25, color=shade, label=side)
    panels["bars"].set(xlim=(0, 1), ylim=(max(len(best), 1) - 0.5, -0.5), yticks=range(len(best)), yticklabels=names)
    panels["bars"].legend(fontsize=8, loc="lower right")
    return card
