"""Draw the race's results: chart.py RESULTS.json PICTURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

source, target = sys.argv[1:]
models = [model for model in json.loads(Path(source).read_text())["models"] if model["ratio"]]
names = [model["model"] for model in models]
figure = Figure(figsize=(7, 0.26 * len(models) + 1), layout="constrained")
axes = figure.subplots()
axes.barh(names, [model["ratio"] for model in models], color="#4878a8")
axes.axvline(1, color="black", linewidth=0.8)
axes.set(xscale="log", xlim=(0.8, None), xlabel="Times the speed of the fastest peer")
axes.xaxis.set_major_formatter("{x:g}")
axes.invert_yaxis()
figure.savefig(target, dpi=90)
