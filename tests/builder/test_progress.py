import subprocess

import pytest

from llamakiln.builder.cmake import tool
from llamakiln.builder.progress import ProgressMeter, cost_of, longest_first

STEPS = [
    *(f"Building CUDA object ggml-cuda.dir/small-{n}.cu.o" for n in range(20)),
    *(
        f"Building CUDA object ggml-cuda.dir/template-instances/mmq-instance-{n}.cu.o"
        for n in range(20)
    ),
]
LINES = [f"[{n}/40] {step}" for n, step in enumerate(STEPS, 1)]


def test_time_left_knows_that_the_slow_files_are_still_to_come():
    meter, now = ProgressMeter(LINES, started=0), 0
    for line, step in zip(LINES[:20], STEPS, strict=False):
        now += cost_of(step) / 4
        progress = meter.read(line, now)
    assert (progress.done, progress.total) == (20, 40)
    assert progress.seconds_left == pytest.approx(sum(map(cost_of, STEPS[20:])) / 4)
    assert progress.seconds_left > 2 * now


def test_nothing_is_promised_at_first_and_other_lines_are_no_progress():
    meter = ProgressMeter(LINES, started=0)
    assert meter.read(LINES[0], 0.1).seconds_left is None
    assert meter.read("warning: [3/4] is not a step", 9) is None


def test_ninja_starts_the_longest_files_first(tmp_path):
    objects = ["g/acc.cu.o", "g/mmq-instance-q4_k.cu.o", "g/norm.cu.o", "g/mmq-instance-nvfp4.cu.o"]
    statements = "".join(f"build {name}: step\n  NAME = {name}\n\n" for name in objects)
    text = f"rule step\n  command = echo $NAME >> order\n{statements}"
    (tmp_path / "build.ninja").write_text(longest_first(text))
    subprocess.run([tool("ninja"), "-j", "1"], cwd=tmp_path, check=True)
    assert (tmp_path / "order").read_text().split() == [objects[n] for n in (3, 1, 0, 2)]
