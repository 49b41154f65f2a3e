"""A figure that a reader redraws with sliders."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.pyplot as plt
from IPython.display import display
from matplotlib.figure import Figure

WIDGET = "application/vnd.jupyter.widget-view+json"


def sliders(draw: Callable[..., Figure], **choices: tuple[Sequence[Any], Any]) -> None:
    """Show `draw(**values)` under a slider for each argument, whose choices come with the one to start at.

    Where no kernel is running, as on GitHub, the first picture stands in.
    """
    import ipywidgets

    controls = {
        name: ipywidgets.SelectionSlider(options=list(values), value=start, description=name)
        for name, (values, start) in choices.items()
    }
    picture = ipywidgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})

    def redraw(_: object = None) -> None:
        figure, content = draw(**{name: control.value for name, control in controls.items()}), io.BytesIO()
        figure.savefig(content, format="png", dpi="figure")
        plt.close(figure)
        picture.value = content.getvalue()

    for control in controls.values():
        control.observe(redraw, "value")
    redraw()
    view = ipywidgets.VBox([*controls.values(), picture])._repr_mimebundle_()[WIDGET]
    display({WIDGET: view, "image/png": bytes(picture.value), "text/plain": "<Figure with sliders>"}, raw=True)
