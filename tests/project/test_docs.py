import re

from support.hosts import CHECKOUT

PAGES = [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]


def test_the_library_pages_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(
        r"```python\n(.*?)```", (CHECKOUT / "docs/library.md").read_text("utf-8"), re.S
    )
    assert len(examples) >= 5
    names = {}
    for example in examples:
        exec(example, names)
    names.clear()


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+)", page.read_text("utf-8"))
    ]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
