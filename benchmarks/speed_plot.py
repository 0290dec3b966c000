"""The plot of `speed.py`: each tool's accuracy against its time, with a panel for each model."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

OURS = {"fast": "fast", "default": "balanced", "max": "max"}
# Each peer's name, colour and marker.
PEERS = {
    "onnxruntime": ("onnxruntime", "#777777", "s"),
    "nncf": ("NNCF", "#d55e00", "^"),
    "aimet": ("AIMET", "#009e73", "D"),
    "adaround": ("AIMET with AdaRound", "#009e73", "X"),
}


def accuracy_against_time(points, file):
    """`points` has the seconds and the SQNR of each model and run."""
    models = list(dict.fromkeys(model for model, _ in points))
    figure, legend = Figure((3 * len(models), 3.3), layout="constrained"), {}
    panels = figure.subplots(1, len(models), squeeze=False)[0]
    for model, panel in zip(models, panels, strict=True):
        ours = {name: points[model, run] for run, name in OURS.items() if (model, run) in points}
        [legend["quantkit"]] = panel.plot(*zip(*ours.values(), strict=True), "o-", color="#0072b2")
        for name, point in ours.items():
            panel.annotate(name, point, (0, 6), textcoords="offset points", ha="center", size=8)
        for run, (name, colour, marker) in PEERS.items():
            if (model, run) in points:
                [legend[name]] = panel.plot(*points[model, run], marker, color=colour)
        panel.set(title=model, xscale="log", xlabel="seconds")
        panel.margins(0.15)
        low, high = panel.get_xlim()
        panel.set_xticks([tick for tick in (1, 3, 10, 30, 100, 300) if low <= tick <= high])
        panel.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("SQNR, dB")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(file, dpi=100)
