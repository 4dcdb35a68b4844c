"""The settings file as people edit and save it."""

import json

import pytest

from memory_mode.backend.errors import PolicyError
from memory_mode.backend.manager.manager import MANAGER
from memory_mode.backend.monitor.settings import Settings
from memory_mode.backend.monitor.watcher import Watcher
from memory_mode.backend.planning.sizes import MB

BUDGETS = {"vram_budget": "6 GB", "ram_budget": "12 GB"}
TEXT = json.dumps({"version": 1, **BUDGETS}, indent=2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "settings.json"


@pytest.fixture
def opened(path):
    """Starts on a file with these bytes, or with these values."""
    watchers = []

    def start(data=None, **values):
        path.write_bytes(json.dumps({"version": 1, **values}).encode() if data is None else data)
        watchers.append(Watcher(MANAGER, path))
        return watchers[-1]

    yield start
    for watcher in watchers:
        watcher.stop()
    MANAGER.reserved_device_bytes = 0


def test_a_file_from_before_the_budgets_opens_whole(opened, caplog):
    watcher = opened(idle_release_minutes=5, reserved_vram="2 GB")
    assert watcher.settings == Settings(5, "2 GB", "off", "off") and not caplog.text


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(BUDGETS).encode(),
        json.dumps({"version": "1", **BUDGETS}).encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "no version", "quoted version"],
)
def test_a_file_as_people_save_it_gives_the_same_settings(opened, caplog, data):
    assert opened(data).saved.with_known_budgets() == Settings(**BUDGETS) and not caplog.text


NOT_UNDERSTOOD = {
    "trailing comma": (TEXT.replace('"12 GB"', '"12 GB",').encode(), "not valid JSON at line"),
    "comment": (f"// my card\n{TEXT}".encode(), "line 1, column 1"),
    "empty": (b"", "line 1, column 1"),
    "list": (b"[]", "one JSON object"),
    "cp1252": (TEXT.replace("6 GB", "6\xa0GB").encode("cp1252"), "UTF-8"),
    "later version": (b'{"version": 2, "budgets": ["6 GB"]}', "version is 2"),
    "repeat": (TEXT.replace('"ram_', '"vram_').encode(), "vram_budget twice"),
}


@pytest.mark.parametrize("form", NOT_UNDERSTOOD)
def test_a_file_that_is_not_understood_is_kept_and_leaves_no_budget_off(opened, path, form):
    data, cause = NOT_UNDERSTOOD[form]
    watcher = opened(data)
    with pytest.raises(PolicyError, match=cause):
        watcher.read_settings().with_known_budgets()
    assert path.read_bytes() == data

    for changes in ({"idle_release_minutes": 5}, {"vram_budget": "4 GB"}):
        watcher.change_settings(changes)
        with pytest.raises(PolicyError, match=r" ram_budget 'unknown, see settings\.old1\.json'"):
            watcher.saved.with_known_budgets()
    watcher.change_settings({"ram_budget": "off"})
    assert watcher.saved.with_known_budgets() == Settings(5, vram_budget="4 GB")
    files = {file.name: file.read_bytes() for file in path.parent.iterdir() if file != path}
    assert files == {"settings.old1.json": data}


def test_a_second_mistake_does_not_overwrite_the_copy_of_the_first(opened, path):
    for data in (b"{ first", b"{ second"):
        opened(data).change_settings(BUDGETS)
    copies = sorted(path.parent.glob("settings.old*"))
    assert [copy.read_bytes() for copy in copies] == [b"{ first", b"{ second"]


def test_a_file_that_cannot_be_read_is_named_and_not_replaced(path):
    path.mkdir()
    watcher = Watcher(MANAGER, path)
    with pytest.raises(PolicyError, match="not possible to read"):
        watcher.saved.with_known_budgets()
    with pytest.raises((IsADirectoryError, PermissionError)):
        watcher.change_settings(BUDGETS)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("bad", ["idle_release_minutes", "vram_budget", "from_a_later_release"])
def test_one_bad_value_is_named_once_and_outlives_a_save_as_do_the_rest(opened, path, caplog, bad):
    good = {"idle_release_minutes": 5, "vram_budget": "6 GB", "ram_budget": "auto"}
    watcher = opened(**good | {bad: "lots"})
    watcher.change_settings({"ram_budget": "8 GB"})
    good["ram_budget"] = "8 GB"
    assert json.loads(path.read_bytes()) == {"version": 1, **good, bad: "lots"}
    good.pop(bad, None)
    (record,), (problem,) = caplog.records, watcher.saved.problems
    assert watcher.settings == Settings(**good) and bad in record.getMessage()
    assert problem.hides_a_budget == (bad == "vram_budget")


def test_an_edit_made_while_running_applies_to_the_next_prompt_and_outlives_a_save(
    gpu, opened, path
):
    watcher = opened(TEXT.encode())
    path.write_text(TEXT.replace("6 GB", "4 GB"))
    watcher.change_settings({"idle_release_minutes": 5})
    assert watcher.settings == Settings(5, "0", "4 GB", "12 GB")
    path.write_text(json.dumps({"vram_budget": "3 GB", "reserved_vram": "8 MB"}))
    watcher.prompt_started()
    assert (watcher.settings.vram_budget, MANAGER.reserved_device_bytes) == ("3 GB", 8 * MB)


@pytest.mark.parametrize(
    ("typed", "kept"), [(" OFF ", "off"), ("", "off"), ("Auto", "auto"), (" 6 gb", "6 gb")]
)
def test_a_budget_is_kept_as_it_was_meant(opened, path, typed, kept):
    opened(**BUDGETS).change_settings({"vram_budget": typed, "ram_budget": typed})
    reopened = Watcher(MANAGER, path).settings
    assert reopened.vram_budget == reopened.ram_budget == kept


def test_an_emptied_reserve_is_0(opened):
    assert opened(reserved_vram=" ").settings == Settings()


def test_a_reserve_saved_for_a_larger_device_is_named_and_blocks_no_change(gpu, opened, path):
    watcher = opened(reserved_vram="900 GB")
    watcher.change_settings({"vram_budget": "1 GB"})
    assert watcher.saved.with_known_budgets() == Settings(vram_budget="1 GB")
    assert "leaves nothing" in watcher.saved.problems[0].text and "900 GB" in path.read_text()
