import ipywidgets

from privtune.lab import slider
from privtune.lab.figures import panels


def test_a_slider_redraws_and_its_first_picture_stands_in(monkeypatch):
    shown, drawn, boxes = [], [], []
    monkeypatch.setattr(slider, "display", lambda bundle, raw: shown.append(bundle))
    monkeypatch.setattr(ipywidgets.Widget, "_widget_construction_callback", boxes.append)

    def draw(height):
        figure, ax = panels()
        drawn.append(ax.axhline(height).get_ydata()[0])
        return figure

    slider.sliders(draw, height=([1, 2, 3], 2))
    control, picture = next(each for each in boxes if isinstance(each, ipywidgets.VBox)).children
    [bundle] = shown
    assert slider.WIDGET in bundle and bundle["image/png"] == picture.value and bundle["image/png"][1:4] == b"PNG"
    control.value = 3
    assert drawn == [2, 3] and picture.value != bundle["image/png"]
