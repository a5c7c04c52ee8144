"""A build moves to another machine, passes the same checks there, and ends in a real request."""

import json
import shutil

import pytest

from llamakiln.profiles.profile import Profile
from llamakiln.store.adopt import adopt
from llamakiln.store.archive import export_build
from support.builds import stored, tiny_model
from support.lab import model_file
from support.launches import save_profile
from support.machines import machine_file


def test_each_machine_finds_its_own_boundary_and_keeps_its_status(kiln, nvml, tmp_path):
    def import_on(name, status):
        nvml(name)
        arguments = ["builds", "import", archive, "--model", tiny_model(tmp_path), "--json"]
        elsewhere = {"LLAMAKILN_HOME": str(tmp_path / name)}
        return json.loads(kiln(*arguments, env=elsewhere, status=status).stdout)

    stored("b1", architectures="120a-real")
    kiln("builds", "mark", "b1", "planned", "--machine", machine_file("rtx5090"))
    archive = tmp_path / "b1.tar.gz"
    kiln("builds", "export", "b1", archive)

    wrong_card = import_on("two-cards", status=1)
    steps = {step["name"]: step["status"] for step in wrong_card["steps"]}
    assert (steps["starts"], steps["kernels"], steps["loads"]) == ("passed", "failed", "not-tested")
    assert wrong_card["boundary"] == "device"
    assert [machine["status"] for machine in wrong_card["machines"]] == ["planned", "excluded"]

    intended = import_on("rtx5090", status=0)
    assert [machine["status"] for machine in intended["machines"]] == ["tested"]


@pytest.mark.parametrize(
    "component", ["server-aug", pytest.param("server-dec", marks=pytest.mark.slow)]
)
def test_a_real_build_serves_from_another_home_after_the_original_is_gone(
    kiln, lab, home, tmp_path, monkeypatch, component
):
    original = tmp_path / "original/bin"
    original.mkdir(parents=True)
    for pattern in ("bin/llama-server", "*/libllama*", "*/libggml*", "*/libmtmd*"):
        for path in lab(component).glob(pattern):
            shutil.copy(path, original)
    # conda-forge's build needs its environment's BLAS, as another would need the system's.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(lab(component) / "lib"))
    archive = export_build(adopt(original, "real"), tmp_path)
    shutil.rmtree(original)
    shutil.rmtree(home / "data")

    monkeypatch.setenv("LLAMAKILN_HOME", str(tmp_path / "elsewhere"))
    save_profile("chat", Profile(model=str(model_file()), context=256, threads=1))
    answer = json.loads(kiln("builds", "import", archive, "--profile", "chat", "--json").stdout)

    assert answer["status"] == "tested"
    assert [step["status"] for step in answer["steps"][-3:]] == ["passed"] * 3
