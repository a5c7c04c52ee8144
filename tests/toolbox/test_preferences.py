import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llamakiln.findings import BadInput
from llamakiln.models.library import add_folder
from llamakiln.toolbox.preferences import load_preferences, preferences_path, save_preferences

SAMPLE = Path(__file__).parents[1] / "data" / "formats" / "settings-1.toml"


def test_format_1_opens_and_keeps_its_comments():
    shutil.copy(SAMPLE, preferences_path())
    assert load_preferences().model_folders == ("~/models", "/mnt/big/gguf")
    save_preferences(theme="nord")
    assert preferences_path().read_text() == SAMPLE.read_text().replace("kiln-light", "nord")


def test_a_newer_format_is_left_alone():
    preferences_path().write_text("format = 2\n")
    with pytest.raises(BadInput, match="in format 2"):
        save_preferences(theme="nord")
    assert preferences_path().read_text() == "format = 2\n"


def test_writers_at_once_all_count(tmp_path):
    folders = [tmp_path / str(number) for number in range(8)]
    for folder in folders:
        folder.mkdir()
    with ThreadPoolExecutor(len(folders)) as pool:
        list(pool.map(add_folder, folders))
    assert sorted(load_preferences().model_folders) == list(map(str, folders))
