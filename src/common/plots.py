"""Plots of training and evaluation results. Each is a figure that a notebook can show and `save` can write."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..schema import FrontEnd
from .storage import replacing

MAX_SPECIES_DRAWN = 40
NOTEBOOK_DPI = 80


class Plot(Figure):
    """A figure that notebooks display without pyplot and its global state."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=NOTEBOOK_DPI)
        return buffer.getvalue()

    def save(self, path: Path | str) -> None:
        with replacing(Path(path)) as draft, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks shows as a box
            self.savefig(draft, dpi=100)


def as_text(name: object) -> str:
    """Escape the dollar signs in a name, since matplotlib reads the text between them as a formula."""
    return str(name).replace("$", r"\$")


def learning_curves(histories: Mapping[str, Sequence[Mapping[str, float]]], plotted: Sequence[str] = ()) -> Plot:
    """Plot training metrics by epoch, with one panel for each metric and one line for each network."""
    names = list(dict.fromkeys(name for history in histories.values() for name in history[0] if name != "epoch"))
    names = [name for name in ("loss", *plotted) if name in names] if plotted else names
    plot = Plot(3.2 * len(names) + 1, 3.2)
    panels = plot.subplots(1, len(names), squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        for label, history in histories.items():
            axes.plot([row["epoch"] for row in history], [row.get(name) for row in history], ".-", ms=3, label=label)
        axes.set(title=name, xlabel="epoch", yscale="log" if "loss" in name else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
    panels[0].legend()
    return plot


def confidence_crops(
    title: str, spectrogram: np.ndarray, front_end: FrontEnd, curve: np.ndarray, crops: Mapping[str, Sequence[float]]
) -> Plot:
    """Plot a recording's spectrogram (mels, frames) above its confidence curve and samples of its crops' starts."""
    plot = Plot(11, 6)
    above, middle, *below = plot.subplots(2 + len(crops), sharex=True, height_ratios=[3, 1.3, *[1.1] * len(crops)])
    duration_s = spectrogram.shape[1] / front_end.frames_per_s
    above.imshow(spectrogram, origin="lower", aspect="auto", cmap="gray_r", extent=(0, duration_s, 0, len(spectrogram)))
    above.set(title=as_text(title), ylabel="mel band")
    middle.bar(np.arange(len(curve)), curve, width=1, align="edge", edgecolor="white")
    middle.set(ylabel=f"score of the\nnext {front_end.window_s:g} s", ylim=(0, 1))
    for axes, (name, starts_s), colour in zip(below, crops.items(), ("tab:gray", "tab:orange"), strict=True):
        axes.barh(np.arange(len(starts_s)), front_end.window_s, left=np.sort(starts_s), color=colour)
        axes.set(ylabel=name, yticks=[], xlim=(0, max(duration_s, front_end.window_s)))
    below[-1].set(xlabel="seconds")
    return plot


def draw_timeline(axes: Axes, names: Sequence[str], end_s: np.ndarray, values: np.ndarray) -> None:
    """Draw the `values` (windows, species) of consecutive windows as coloured cells, a row for each species."""
    edges_s = np.append(0, end_s)
    axes.pcolormesh(
        edges_s, np.arange(len(names) + 1), values.T.astype(float), cmap="Blues", vmin=0, vmax=1.5, ec="white"
    )
    for window, row in zip(*values.nonzero(), strict=True):
        if values.dtype != bool and values[window, row] >= 0.05:
            position = (edges_s[window : window + 2].mean(), row + 0.5)
            colour = "white" if values[window, row] > 1 else "black"
            axes.annotate(f"{values[window, row]:.2f}", position, ha="center", va="center", fontsize=8, color=colour)
    axes.set_yticks(np.arange(len(names)) + 0.5, list(map(as_text, names)))
    axes.set(xlabel="seconds", ylim=(len(names), 0))


def lowest_aucs(aucs: Mapping[str, float]) -> Plot:
    """Plot a bar for each of the species with the lowest AUC, with the worst at the top."""
    lowest = sorted(aucs, key=aucs.__getitem__)[:MAX_SPECIES_DRAWN][::-1]
    plot = Plot(7, 1 + 0.25 * len(lowest))
    axes = plot.subplots()
    axes.bar_label(axes.barh(list(map(as_text, lowest)), [aucs[name] for name in lowest]), fmt="%.3f", padding=2)
    axes.axvline(0.5, color="black", linewidth=0.8, linestyle=":")
    axes.set(xlabel="out-of-fold AUC; 0.5 is chance", xlim=(0, 1.1))
    return plot


def curve_peaks(peaks: Mapping[str, Sequence[float]]) -> Plot:
    """Plot a histogram of the peaks of the recordings' confidence curves, stacked by group of recordings."""
    plot = Plot(7, 3)
    axes = plot.subplots()
    axes.hist(list(peaks.values()), bins=20, range=(0, 1), stacked=True, label=list(peaks))
    axes.set(xlabel="highest probability of the labelled species", ylabel="recordings")
    axes.legend()
    return plot


def species_counts(counts: Mapping[str, int], title: str) -> Plot:
    """Plot a bar chart of the number of rows for each of the commonest species."""
    commonest = sorted(counts, key=counts.__getitem__)[-MAX_SPECIES_DRAWN:]
    plot = Plot(7, 1.2 + 0.25 * len(commonest))
    axes = plot.subplots()
    axes.bar_label(axes.barh(list(map(as_text, commonest)), [counts[name] for name in commonest]), padding=2)
    axes.set(title=as_text(title), xlabel="rows")
    return plot


def precision_recall(
    names: Sequence[str], truth: np.ndarray, scores: np.ndarray, precision: np.ndarray, recall: np.ndarray
) -> Plot:
    """Plot a precision-recall curve for each species with a positive row, and mark its point after post-processing."""
    from sklearn.metrics import precision_recall_curve  # slow to import, and a scan's plots do not need it

    drawn = np.flatnonzero(truth.any(axis=0)).tolist()
    n_columns = 6
    n_rows = max(-(-len(drawn) // n_columns), 1)
    plot = Plot(12, 1.7 * n_rows + 0.6)
    panels = plot.subplots(n_rows, n_columns, squeeze=False, sharex=True, sharey=True).ravel()
    for axes, column in zip(panels, drawn, strict=False):
        precisions, recalls, _ = precision_recall_curve(truth[:, column], scores[:, column])
        axes.plot(recalls, precisions, drawstyle="steps-post")
        axes.plot(recall[column], precision[column], "o", color="tab:orange")
        axes.set_title(f"{as_text(names[column])} ({truth[:, column].sum()})", fontsize=9)
        axes.set(xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
    for axes in panels[len(drawn) :]:
        axes.set_visible(False)
    plot.supxlabel("recall" if len(drawn) else "no species has an example")
    plot.supylabel("precision")
    return plot


def confusion(names: Sequence[str], counts: np.ndarray) -> Plot:
    """Plot a confusion matrix with the true labels as rows. Each cell is coloured by its share of the row."""
    side = 3.5 + 0.22 * len(names)
    plot = Plot(side, side)
    axes = plot.subplots()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=7, color=colour)
    axes.set_xticks(range(len(names)), list(map(as_text, names)), rotation=90, fontsize=8)
    axes.set_yticks(range(len(names)), list(map(as_text, names)), fontsize=8)
    axes.set(xlabel="answered", ylabel="labelled")
    return plot
