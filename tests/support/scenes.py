"""Each screen in its main states, for the snapshot tests and the pictures in the manual."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from llamakiln.builder.offers import Ref
from llamakiln.builder.progress import Output, Phase, Progress
from llamakiln.diagnose import explain_file
from llamakiln.experiments.bisect.judging import Bisection
from llamakiln.experiments.compare import Cell
from llamakiln.experiments.experiment import Commits, Said, Status, Tried
from llamakiln.experiments.results import Reading, Summary
from llamakiln.experiments.tune.procedure import Tuning
from llamakiln.experiments.upgrade import Upgrade
from llamakiln.findings import Cancelled, Refused, note
from llamakiln.models.forecast import Speed
from llamakiln.monitor.endpoints import Endpoint
from llamakiln.monitor.sample import Request, Sample, Slot
from llamakiln.toolbox.documents import try_read
from llamakiln.toolbox.text import GIB
from llamakiln.tui.experiments import starting
from llamakiln.tui.experiments.screen import Shown
from llamakiln.views import experiments
from support.hub import serving_hub
from support.serving import end_processes_of
from support.tui import go_to_row, opened, screen_text, type_in, until
from support.workstation import NOW, PORT, Workstation, in_utc, wave

SIZES = ((80, 24), (160, 48))
PICTURE_SIZE = (120, 36)
PICTURED = {
    "machine": "machine-first-run",
    "compile": "compile-building",
    "builds": "builds",
    "launch": "launch",
    "monitor": "monitor-busy",
    "bisect": "bisect-running",
}
"""The scene of each picture in docs/images."""
SCENES = {}

_FORMATS = Path(__file__).parents[1] / "data/formats"
_FONTS = '"DejaVu Sans Mono", Menlo, Consolas'
_FONT_PIXELS = 20.27
"""At which these fonts' cells are as wide as the picture's, so that borders join."""
_UNITS = ("fattn-mma-f16-instance-ncols1_8", "mmq-instance-q4_k", "mmq-instance-q6_k", "mmvq")
_SERVER_LOG = Output(("load_tensors: offloaded 53/53 layers to GPU", "main: model loaded"))
_COMPILE_ERROR = """\
[61/412] Building CXX object src/CMakeFiles/llama.dir/llama-graph.cpp.o
FAILED: src/CMakeFiles/llama.dir/llama-graph.cpp.o
../source/src/llama-graph.cpp:1412:23: error: 'struct llama_hparams' has no member named 'n_embd_head'; did you mean 'n_embd_head_k'?
 1412 |     const int64_t n = hparams.n_embd_head;
ninja: build stopped: subcommand failed.
"""  # noqa: E501


def scene(tab, *, machine="two-cards", furnished=True):
    def register(play):
        SCENES[play.__name__.replace("_", "-")] = play, tab, machine, furnished
        return play

    return register


@contextlib.asynccontextmanager
async def staged(name, home, patch, size):
    """The app, at rest in that scene."""
    play, tab, machine, furnished = SCENES[name]
    in_utc(patch)
    station = Workstation(home, patch, machine)
    if furnished:
        station.furnish()
    patch.setattr("llamakiln.tui.app._since_last_time", lambda _: [])
    try:
        async with opened(tab, station.machine, size) as pilot:
            await play(pilot, station)
            await _at_rest(pilot)
            yield pilot
    finally:
        station.later.close()
        end_processes_of(station.home / "llamakiln")


async def _at_rest(pilot):
    """Only long work may still be under way, and the screen has stopped changing."""
    app, seen = pilot.app, []
    while len(seen) < 4 or len(set(seen[-4:])) > 1:
        app.clear_notifications()
        await pilot.pause(0.1)
        is_working = len([one for one in app.workers if not one.is_finished]) > len(app.jobs)
        seen.append(len(seen) if is_working else as_text(app))
        assert len(seen) < 1200, screen_text(app)


def as_text(app):
    """Without what shows through around a dialog, which is drawn or not as timing has it."""
    strips = app.screen._compositor.render_strips()
    for box in app.screen.query(".dialog"):
        left, top, right, bottom = box.region.corners
        inside = [" " * left + strip.crop(left, right).text for strip in strips[top:bottom]]
        rows = [""] * top + inside + [""] * (len(strips) - bottom - 1) + [strips[-1].text]
        return "\n".join(row.rstrip() for row in rows)
    return screen_text(app)


def as_svg(app):
    svg = re.sub(r"@font-face \{.*?\}\s*", "", app.export_screenshot(), flags=re.DOTALL)
    svg = svg.replace("Fira Code", _FONTS).replace(
        "font-size: 20px", f"font-size: {_FONT_PIXELS}px"
    )
    svg = re.sub(r"terminal-\d+", "terminal", svg)
    return svg.replace("<svg ", '<svg xml:space="preserve" ', 1)


async def _history_drawn(pilot):
    timeline = pilot.app.tabs[pilot.app.active].query_one("Cards")._timeline
    await until(pilot, lambda: timeline._latest == NOW)


@scene("machine", furnished=False)
async def machine_first_run(pilot, station):
    await _history_drawn(pilot)


@scene("machine", machine="driver-only", furnished=False)
async def machine_with_only_a_driver(pilot, station):
    await _history_drawn(pilot)


@scene("machine")
async def machine_ready(pilot, station):
    await _history_drawn(pilot)


@scene("compile", furnished=False)
async def compile_proposed(pilot, station):
    await go_to_row(pilot, "toolkit")


@scene("compile", furnished=False)
async def compile_refused(pilot, station):
    await go_to_row(pilot, "toolkit")
    await pilot.press("left")


@scene("compile", furnished=False)
async def compile_architectures(pilot, station):
    await go_to_row(pilot, "architectures")
    await pilot.press("enter", "down", "space")


@scene("compile", furnished=False)
async def compile_patches(pilot, station):
    await go_to_row(pilot, "patches")
    await pilot.press("enter")


@scene("compile", furnished=False)
async def compile_options(pilot, station):
    await go_to_row(pilot, "options")
    await pilot.press("enter", "down", "down", "space")


@scene("compile", furnished=False)
async def compile_refs(pilot, station):
    refs = [Ref(f"b{11240 - n}", "2026-12-13", f"CUDA: change number {n}") for n in range(20)]
    station.patch.setattr("llamakiln.tui.compile.dialogs.refs_of", lambda *_: refs)
    await go_to_row(pilot, "ref")
    await pilot.press("enter")


async def _build_with(pilot, station, ending):
    def follow(listener, ask, cancel, leave):
        listener(Phase("compile"))
        folder = "ggml/src/ggml-cuda/CMakeFiles/ggml-cuda.dir"
        steps = (
            f"[{n}/412] Building CUDA object {folder}/{_UNITS[n % 4]}.cu.o" for n in range(1, 61)
        )
        listener(Output(tuple(steps)))
        listener(Progress(60, 412, 371))
        return ending(listener, leave)

    station.patch.setattr(
        "llamakiln.detached.tasks.start", lambda _: SimpleNamespace(follow=follow)
    )
    station.patch.setattr("llamakiln.tui.compile.tab.time", SimpleNamespace(time=lambda: NOW - 134))
    await pilot.press("b")


@scene("compile", furnished=False)
async def compile_building(pilot, station):
    def go_on(listener, leave):
        leave.wait()
        raise Cancelled

    await _build_with(pilot, station, go_on)
    await until(pilot, "60/412")


@scene("compile", furnished=False)
async def failure(pilot, station):
    log = station.home / "build.log"
    log.write_text("\n" * 60 + _COMPILE_ERROR)

    def fail(listener, leave):
        listener(Output(tuple(_COMPILE_ERROR.splitlines())))
        raise Refused.of(explain_file(log), log)

    await _build_with(pilot, station, fail)
    await until(pilot, "What went wrong")


@scene("compile", furnished=False)
async def compile_failed(pilot, station):
    await failure(pilot, station)
    await pilot.press("escape")


@scene("builds", furnished=False)
async def builds_empty(pilot, station):
    await until(pilot, "No builds yet")


@scene("builds")
async def builds(pilot, station):
    await until(pilot, "2 builds")


@scene("launch", furnished=False)
async def launch_empty(pilot, station):
    await until(pilot, "No profiles yet")


@scene("launch")
async def launch(pilot, station):
    tab = pilot.app.tabs["launch"]
    tab.select("glimmer")
    await until(pilot, lambda: tab.preview and tab.form.rows)
    await go_to_row(pilot, "context")


@scene("launch")
async def launch_too_large(pilot, station):
    await launch(pilot, station)
    await pilot.press("enter", "enter")
    await type_in(pilot, "1024k")
    await until(pilot, "edited")
    await until(pilot, lambda: pilot.app.tabs["launch"].preview)


@scene("launch")
async def launch_help(pilot, station):
    await launch(pilot, station)
    await go_to_row(pilot, "ubatch")
    await pilot.press("question_mark")


@scene("launch")
async def launch_fit(pilot, station):
    await launch(pilot, station)
    await pilot.press("F")
    await until(pilot, "Speeds are forecast")


@scene("launch")
async def launch_models(pilot, station):
    await launch(pilot, station)
    await pilot.press("n")
    await until(pilot, "Muse-Glimmer")


@scene("launch", furnished=False)
async def launch_quants(pilot, station):
    (station.home / "hub").mkdir()
    hub = station.later.enter_context(serving_hub(station.home / "hub"))
    hub.add("org/tiny-100M").add_quants("tiny", ["Q2_K", "Q4_K_M", "Q8_0"], stem="tiny")
    station.patch.setenv("HF_ENDPOINT", hub.url)
    await pilot.press("n")
    await until(pilot, "None found")
    await type_in(pilot, "org/tiny-100M")
    await until(pilot, "is recommended")


@scene("launch")
async def palette(pilot, station):
    await launch(pilot, station)
    await pilot.press("ctrl+p", *"build")
    await until(pilot, "Compile: Build this recipe")


@scene("launch")
async def launch_group(pilot, station):
    station.add_group()
    tab = pilot.app.tabs["launch"]
    tab.reload(lambda: tab.select("daily"))
    await until(pilot, lambda: tab.group and tab.preview)


@scene("monitor")
async def monitor_no_server(pilot, station):
    await _history_drawn(pilot)


@scene("monitor")
async def monitor_history(pilot, station):
    await _history_drawn(pilot)
    await pilot.press("h")


def _sample(station, second):
    """Requests of fifty seconds, each with its prompt, its answer and a pause."""
    into, number = (second - NOW - 20) % 50, (second - NOW - 20) // 50
    phase = "prompt" if into < 6 else "generating" if into < 40 else "idle"
    generation = wave(second, 17, 16.9, 17.8) * (phase == "generating")
    prompt = wave(second, 5, 740, 830) * (phase == "prompt")
    used = int(9200 + into * 21)
    requests = [
        Request(
            n, 0, NOW - 30 - 50 * n, True, 5230 - 310 * n, 3900, 794.0, 590, 17.3 + n / 10, None
        )
        for n in range(6)
    ]
    cards = station.readings(second, 100 * (phase != "idle"), (13.1 * GIB, 9.4 * GIB))
    return Sample(
        time=second,
        state="idle" if phase == "idle" else "busy",
        generation_tps=generation,
        prompt_tps=prompt,
        expected=Speed(
            depth=used,
            generation_tps=17,
            prompt_tps=780,
            generation_range=(14, 20),
            prompt_range=(470, 1200),
        ),
        generated_tokens=int(5100 + 590 * number),
        queued=0,
        tokens_per_joule=generation / sum(card.watts for card in cards),
        slots=(Slot(0, phase, 131072, used, generation, prompt),),
        requests=tuple(requests),
        cards=cards,
    )


async def _watch(pilot, station, last):
    endpoint = Endpoint(name="glimmer", url=f"http://127.0.0.1:{PORT}", profile="glimmer")
    run = SimpleNamespace(started=NOW - 7800)
    is_up = last.state != "down"
    server = SimpleNamespace(
        state="ready" if is_up else "stopped",
        alive=is_up,
        process=is_up,
        build="v1.0.0-cuda13.3",
        profile="glimmer",
        run=run,
    )

    @contextlib.contextmanager
    def watch(_, show_log):
        def samples(stop):
            yield last
            stop.wait()

        show_log(
            [
                line
                for task in range(2140, 2150)
                for line in (
                    f"slot 0 task {task}: new prompt, n_ctx_slot = 131072, n_tokens = 9130",
                    "prompt eval time = 6586.90 ms / 5230 tokens (794.00 tokens per second)",
                    "eval time = 34104.05 ms / 590 tokens (17.30 tokens per second)",
                )
            ]
        )
        yield SimpleNamespace(endpoint=endpoint, server=server, failure=None, samples=samples)

    def recall(session):
        for second in range(int(NOW) - 200, int(last.time)):
            session.timeline.add(_sample(station, second))

    station.patch.setattr("llamakiln.tui.monitor.session.Watch", watch)
    station.patch.setattr("llamakiln.tui.monitor.session.Session._recall", recall)
    pilot.app.tabs["monitor"].watch_endpoint(endpoint)
    await until(pilot, "Activity")


@scene("monitor")
async def monitor_busy(pilot, station):
    await _watch(pilot, station, _sample(station, NOW))


@scene("monitor")
async def monitor_idle(pilot, station):
    await _watch(pilot, station, _sample(station, NOW + 17))


@scene("monitor")
async def monitor_stopped(pilot, station):
    stopped = note("server-stopped", "glimmer: stopped.")
    idle = _sample(station, NOW + 17)
    nothing = {"generation_tps": None, "prompt_tps": None, "slots": (), "expected": None}
    last = replace(idle, state="down", findings=(stopped,), cards=station.readings(NOW), **nothing)
    await _watch(pilot, station, last)


@scene("builds")
async def bisect_form(pilot, station):
    await until(pilot, "2 builds")
    await pilot.press("B")
    await until(pilot, "Check with")
    await pilot.press("shift+tab", "shift+tab")


async def _running(pilot, kind, events):
    def work(watcher):
        for event in events:
            watcher.tell(event)
        watcher.cancel.wait()
        raise Cancelled

    starting._run(pilot.app.tabs[pilot.app.active], kind, work, Shown)
    await until(pilot, events[-1].doing)


def _compiling():
    folder = "ggml/src/ggml-cuda/CMakeFiles/ggml-cuda.dir"
    return Output(
        tuple(f"[{n}/96] Building CUDA object {folder}/{_UNITS[n % 4]}.cu.o" for n in range(1, 42))
    )


def _tried(title, generation):
    return Tried(
        title, Reading(verdict="passed", generation_tps=generation, prompt_tps=42 * generation)
    )


@scene("builds")
async def bisect_running(pilot, station):
    states = ("good",) * 28 + ("suspect",) * 7 + ("trying",) + ("suspect",) * 7 + ("bad",) * 14
    events = [
        _tried("glimmer on b11180", 17.4),
        Said("ok", "b11180 is good."),
        Tried("glimmer on b11237", Reading(verdict="crash")),
        Said("error", "b11237 is bad: it crashes."),
        Said("ok", "b11208: good (passed)  server: reuse the prompt cache between slots"),
        Said("error", "b11224: bad (crash)  CUDA: fuse the gate into the expert product"),
        Commits("b11180", "b11237", states),
        _compiling(),
        Status("Building b11216", "", 0.55, 610, compiling=Progress(41, 96, 48)),
    ]
    await _running(pilot, "bisect", events)


@scene("builds")
async def upgrade_running(pilot, station):
    commits = Commits("v1.0.0-cuda13.3", "v1.1.0", ("suspect",) * 211 + ("trying",))
    status = Status("Building v1.1.0", "", 0.3, 420, compiling=Progress(41, 96, 190))
    await _running(pilot, "upgrade", [commits, _compiling(), status])


@scene("builds")
async def compare_running(pilot, station):
    trials = [
        _tried("glimmer on v0.9.2-cuda13.3", 16.3),
        _tried("glimmer on v1.0.0-cuda13.3", 17.4),
    ]
    status = Status("Trying glimmer on v1.0.0-cuda13.3", "Loading the model", 0.33, 95)
    await _running(pilot, "compare", [*trials, _SERVER_LOG, status])


@scene("launch")
async def tune_running(pilot, station):
    trials = [_tried(f"micro-batch {256 << n}", 17.2 + n / 10) for n in range(4)]
    await _running(
        pilot, "tune", [*trials, _SERVER_LOG, Status("Trying split 31:22", "Loading", 0.4, 360)]
    )


async def _result(pilot, kind, shown):
    starting._run(pilot.app.tabs[pilot.app.active], kind, lambda _: shown, lambda done: done)
    await until(pilot, "c Copy")


def _stored(name, model):
    return try_read(_FORMATS / f"{name}-1.json", model)


@scene("builds")
async def bisect_result(pilot, station):
    shown = starting._bisected(pilot.app.tabs["builds"], _stored("bisect", Bisection))
    await _result(pilot, "bisect", shown)


@scene("builds")
async def upgrade_result(pilot, station):
    refused = _stored("upgrade", Upgrade)
    three = [refused.results[0].replace(profile=name) for name in ("chat", "coder", "glimmer")]
    shown = starting._upgraded(pilot.app.tabs["builds"], refused.replace(results=three))
    await _result(pilot, "upgrade", shown)


@scene("builds")
async def compare_result(pilot, station):
    def cell(build, toolkit, generation):
        rates = [_tried("", generation + n / 10).reading for n in range(3)]
        result = Summary.of([one.replace(peak_gpu_bytes=22 * GIB) for one in rates])
        profile = "llama-3.1-8b-instruct-long-context"
        changes = {"build": build, "toolkit": toolkit, "profile": profile, "result": result}
        return _stored("comparison", Cell).replace(**changes)

    cells = [
        cell("v1.0.0-cuda13.3", "CUDA 13.3", 71.4),
        cell("b11237-cuda12.9-disable-pdl", "CUDA 12.9", 74.0),
    ]
    await _result(pilot, "compare", Shown(experiments.matrix_page(cells)))


@scene("launch")
async def tune_result(pilot, station):
    await _result(pilot, "tune", starting._tuned(pilot.app.tabs["launch"], _stored("tune", Tuning)))
