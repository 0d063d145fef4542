"""docs/reference.md matches the source."""

from support import reference


def test_the_reference_page_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render_page(), (
        f"docs/reference.md is stale; regenerate it with `{reference.COMMAND}`"
    )


def test_every_public_name_has_a_docstring():
    assert reference.build_reference().undocumented == []
