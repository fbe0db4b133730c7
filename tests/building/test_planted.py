"""Running the planted errors is slow, so this only checks that they still apply."""

import pytest

from bookbuild import pages, planted


@pytest.mark.parametrize("chapter", pages.chapters([]), ids=lambda path: path.stem)
def test_each_planted_error_changes_its_file(chapter):
    spoilt = list(planted.errors(chapter))
    assert spoilt
    for about, target, text in spoilt:
        assert text != target.read_text(encoding="utf-8"), about
