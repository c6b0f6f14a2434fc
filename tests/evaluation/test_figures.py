"""What a reader would find fault with in the figures."""

import io

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from demur.evaluation.labelled import LabelledRows
from demur.inference import overlay
from demur.report import behaviour
from demur.report.page import Section, write_page
from demur.results.table import tidy
from demur.uncertainty import Promises
from samples import KL, simulated_table


def knees(**columns):
    return LabelledRows.of(tidy(simulated_table(60).assign(target="kl", **columns)), KL, Promises())


def test_a_legend_covers_no_part_of_its_axes():
    with Section("").axes("curves", "", "x", "y") as axes:
        for number in range(9):
            axes.plot([0, 1], [number, 9 - number], label=f"a rather long name of a score, {number}")
    assert not axes.figure.legends[0].get_window_extent().overlaps(axes.bbox)


def test_each_branch_has_the_colour_in_the_chart_that_it_has_on_the_overlays(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    behaviour.branches(knees(attention_medial_peak=0.2, attention_lateral_peak=0.1))
    colours = {bars.get_label(): 255 * np.array(to_rgb(bars[0].get_color())) for bars in figures[0].axes[0].containers}
    np.testing.assert_allclose([colours["medial branch"], colours["lateral branch"]], [overlay._ORANGE, overlay._SKY])


def test_a_worst_cases_picture_is_shown_near_its_own_size_so_that_its_text_can_be_read(tmp_path):
    png = io.BytesIO()
    Image.new("RGB", (1000, 10)).save(png, "PNG")
    write_page(tmp_path / "page.html", "", "", [], {"kl": [behaviour.worst_cases(knees(), lambda _: png.getvalue())]})
    assert 'style="width: 840px"' in (tmp_path / "page.html").read_text()
