"""The README's headline figures are those of the results page. tests/recmill/examples runs its pipeline file."""

import re

from tests.docs.pages import DOCS
from tests.support.paths import ROOT

FIGURE = re.compile(r"\d+\.\d+")


def test_every_headline_figure_is_on_the_results_page():
    section = (ROOT / "README.md").read_text().partition("## Results")[2].partition("\n## ")[0]
    headline_figures = set(FIGURE.findall(section))
    assert headline_figures
    assert headline_figures <= set(FIGURE.findall((DOCS / "results.md").read_text()))
