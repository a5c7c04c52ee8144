import subprocess

import pytest

from llamakiln.builder.cmake import tool
from llamakiln.store.cmake_cache import is_on


@pytest.mark.parametrize("value", ["ON", "y", "2", "enabled", "", "0", "off", "LIB-NOTFOUND"])
def test_a_switch_is_read_as_cmake_reads_it(tmp_path, value):
    script = tmp_path / "switch.cmake"
    script.write_text('if(SWITCH)\n  message("on")\nendif()\n')
    said = subprocess.run(
        [tool("cmake"), f"-DSWITCH={value}", "-P", script],
        capture_output=True,
        text=True,
        check=True,
    )
    assert is_on(value) == (said.stderr == "on\n")
