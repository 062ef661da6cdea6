"""The manual's examples work. pages.py says how a page marks them."""

import pytest

from tests.docs.pages import hand_written_pages, how_to_pages
from tests.docs.running import run_page
from tests.docs.validation import validate_page


@pytest.mark.parametrize("page", hand_written_pages(), ids=lambda page: page.stem)
def test_the_pipeline_files_and_commands_are_valid(page, tmp_path):
    validate_page(page, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", how_to_pages(), ids=lambda page: page.stem)
def test_the_how_to_runs_and_prints_what_it_shows(page, tmp_path):
    run_page(page, tmp_path)
