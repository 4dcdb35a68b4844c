"""The test servers have the pack in a folder with a dot in its name."""

from support.hosts import CHECKOUT


def test_the_panel_loads_once_and_help_is_where_the_frontend_looks(each_cpu):
    (script,) = [url for url in each_cpu.get("/extensions") if url.endswith("/outcomes.js")]
    assert each_cpu.get(script) == (CHECKOUT / "web" / "outcomes.js").read_bytes()
    for pack in ("Memory", "Memory%20Mode%20(1)", "%E5%86%85%E5%AD%98"):
        page = each_cpu.get(f"/extensions/{pack}/docs/MemoryMode.md")
        assert page == (CHECKOUT / "web" / "docs" / "MemoryMode.md").read_bytes()
    assert each_cpu.request("/extensions/Memory/docs/MemoryModeNothing.md")[0] == 404
    assert each_cpu.request("/api/workflow_templates/other/Low%20RAM.json")[0] == 404
