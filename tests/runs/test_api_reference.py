import api_reference

from reflectory import api


def test_the_page_is_current_and_has_every_public_name():
    page = api_reference.page()
    assert [
        name for name in api.__all__ if f"### {name}\n" not in page and f"[`{name}`]" not in page
    ] == []
    assert api_reference.PAGE.read_text() == page, "run `make docs`"
