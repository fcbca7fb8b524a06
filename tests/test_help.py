import inspect

import pytest

import steerlens as sl

CALLABLE = [name for name in sl.__all__ if not name.endswith(("Error", "Warning", "Interrupted"))]


@pytest.mark.parametrize("name", CALLABLE)
def test_help_shows_a_docstring_and_a_short_signature(name):
    public = getattr(sl, name)
    assert inspect.getdoc(public)
    assert len(str(inspect.signature(public))) < 700
