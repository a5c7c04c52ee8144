"""The start script imports, fits the two cards, and exports to one with the same arguments."""

from llamakiln.fitting.memory import estimate_profile
from llamakiln.launch.checking import check_launch
from llamakiln.profiles.saved import create_profile, load_profile
from llamakiln.transfer.exporting import export_profile
from llamakiln.transfer.importing import import_file
from support.builds import WITH_BLACKWELL, stored
from support.launches import meaning, really_run, recorder, recording_build
from support.machines import described_machine
from support.models import sample_model, write_projector

SCRIPT = """#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")"
CUDA=/usr/local/cuda-13.3
export LD_LIBRARY_PATH="$CUDA/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
MODELS="$PWD/my models"
PORT="${GLIMMER_PORT:-8082}"
SAMPLING=(--temp 1.0 --top-p 0.95 --top-k 64)

[ -f "$MODELS/glimmer.gguf" ] || { echo "No model" >&2; exit 1; }
echo "Started at $(date)"
exec ./bin/llama-server \\
  -m "$MODELS/glimmer.gguf" \\
  --mmproj "$MODELS/mmproj.gguf" \\
  -ngl 99 -c $((32 * 1024)) -np 2 \\
  --alias "Muse Glimmer" \\
  --host 0.0.0.0 --port "$PORT" \\
  --jinja "${SAMPLING[@]}" "$@"
"""


def test_the_script_becomes_a_profile_and_a_script_again(tmp_path):
    server = recorder(tmp_path / "bin")
    sample_model(tmp_path / "my models", "muse-glimmer", "glimmer.gguf")
    write_projector(tmp_path / "my models/mmproj.gguf", width=6656, mib=1000)
    (tmp_path / "start.sh").write_text(SCRIPT)

    imported = import_file(tmp_path / "start.sh")
    assert (imported.program, imported.findings) == (server, ())
    create_profile("glimmer", imported.profile)
    profile, machine = load_profile("glimmer"), described_machine("two-cards")

    estimate = estimate_profile(profile, machine, None)
    assert estimate.fits
    assert [bool(card.weights) for card in estimate.devices] == [True, True]

    code = stored("cuda", backend=WITH_BLACKWELL).manifest.architectures
    old = recording_build(tmp_path, "apr", architectures=code, model_architectures=["llama"])
    findings = check_launch("glimmer", build=old, machine=machine).findings
    assert [finding.cause for finding in findings[:2]] == ["model-arch-unknown", "open-to-network"]

    (tmp_path / "exported.sh").write_text(export_profile("glimmer", profile, "script", None).text)
    theirs, their_env, their_folder = really_run(["bash", "start.sh"], tmp_path)
    ours, our_env, our_folder = really_run(["sh", "exported.sh"], tmp_path)
    assert meaning(ours) == meaning(theirs)
    assert (our_env["LD_LIBRARY_PATH"], our_folder) == (their_env["LD_LIBRARY_PATH"], their_folder)
