import pytest

from llamakiln.fitting.memory import estimate_profile
from llamakiln.launch.preview import Outlook, outlook_of
from llamakiln.profiles.profile import KEYS, Profile
from llamakiln.profiles.saved import create_profile, load_profile, profile_names, profile_path
from llamakiln.profiles.secrets import key_path
from llamakiln.server import servers
from llamakiln.server.history import get_server
from llamakiln.server.launch import spare_port
from llamakiln.store.adopt import adopt
from llamakiln.store.builds import build_names
from llamakiln.toolbox.preferences import load_preferences
from llamakiln.transfer.importing import running_servers
from llamakiln.tui.launch.form import defaults
from llamakiln.tui.launch.memory import MemoryBars, SpeedLine
from llamakiln.tui.launch.rows import HEADING, rows_for, stepped
from support import miniature
from support.lab import model_file, ready_server
from support.machines import described_machine
from support.models import sample_model, without_usual_folders, write_model, write_projector
from support.serving import miniature_launch, running
from support.tui import opened, screen_text, shows, type_in, until

TWO_CARDS = described_machine("two-cards")
FAST, SLOW = (gpu.uuid for gpu in TWO_CARDS.gpus)


@pytest.fixture
def chat(tmp_path):
    model = str(sample_model(tmp_path, "llama"))
    settings = {"context": 32768, "parallel": 2, "gpu_layers": "all", "tensor_split": (33, 0)}
    return create_profile("chat", Profile(model=model, gpus=(FAST, SLOW), **settings), "# Mine\n")


def tab_of(pilot):
    return pilot.app.tabs["launch"]


async def on_row(pilot, key):
    form = tab_of(pilot).form
    await until(pilot, lambda: any(row.key == key for row in form.rows))
    form.focus()
    form.highlighted = [row.key for row in form.rows].index(key)
    await pilot.pause()


async def enter_value(pilot, key, text):
    await on_row(pilot, key)
    await pilot.press("enter")
    await until(pilot, "Empty resets it")
    await type_in(pilot, text)


async def test_a_newcomer_gets_to_tokens_by_accepting_what_is_proposed(tmp_path, monkeypatch):
    adopt(ready_server())
    (tmp_path / "models").mkdir()
    (tmp_path / "models/small.gguf").symlink_to(model_file())
    without_usual_folders(monkeypatch, tmp_path)
    proposal = Profile(parallel=1, port=spare_port(), threads=1)
    monkeypatch.setattr("llamakiln.tui.launch.new_profile.PROPOSED", proposal)
    async with opened("launch") as pilot:
        for sight, key in (
            ("n Make one for a model", "n"),
            ("small Q8_0 138 MiB 8k ~", "enter"),
            ("Fitted to this machine", "enter"),
            ("Name the profile", "enter"),
            ("Ready. Press l to launch it", "l"),
        ):
            await until(pilot, sight)
            await pilot.press(key)
        await until(pilot, "[5 Monitor]")
        with servers.client_for(get_server("small")) as client:
            assert "Paris" in client.chat("What is the capital of France?", max_tokens=16).text
        await pilot.press("4")
        await until(pilot, "Running at http://127.0.0.1")
        assert shows(pilot.app, "Memory (measured)")
        await pilot.press("h")
        await until(pilot, "180 / 180")
    servers.stop_named("small")


async def test_bars_and_presets_follow_the_keys_and_fit_mends_it(chat):
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "2 slots of 16,384")
        assert shows(pilot.app, "✓64k !128k")
        await on_row(pilot, "context")
        await pilot.press("right", "right")
        await until(pilot, "This does not fit on GPU 0")
        assert shows(pilot.app, "GiB over")
        await on_row(pilot, "tensor_split")
        await pilot.press("left", "left")
        bars = pilot.app.query_one(MemoryBars)
        await until(pilot, lambda: [use.layers for use in bars.estimate.devices] == [31, 2])
        await pilot.press("F")
        await until(pilot, "Best for 131,072 tokens")
        await pilot.press("enter")
        await until(pilot, "It fits.")
        assert load_profile("chat") == chat
        await pilot.press("s")
        await until(pilot, lambda: not tab_of(pilot).profiles.unsaved)
    assert load_profile("chat").context == 131072
    assert estimate_profile(load_profile("chat"), TWO_CARDS, None).fits
    assert profile_path("chat").read_text().startswith("# Mine")


async def test_fit_says_what_it_gave_up(tmp_path):
    create_profile("big", Profile(model=str(sample_model(tmp_path, "qwen3moe")), context=262144))
    async with opened("launch", TWO_CARDS, size=(160, 50)) as pilot:
        await until(pilot, "Memory (")
        await pilot.press("F")
        await until(pilot, "of experts on CPU")
        assert all(shows(pilot.app, words) for words in ("Balanced", "tok/s", "gives up nothing"))
        await pilot.press("enter")
        await until(pilot, "layers, stay on the CPU")
        await until(pilot, "--n-cpu-moe")


async def test_the_speed_follows_the_keys_and_says_where_there_is_none(chat):
    def forecast():
        return pilot.app.query_one(SpeedLine).forecast.speeds[0].generation_tps

    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "Tokens/s  ~")
        whole = forecast()
        await on_row(pilot, "gpu_layers")
        await pilot.press("left", "left", "left", "left")
        await until(pilot, lambda: forecast() < 0.8 * whole)
        await until(pilot, "other settings are forecast to")
        await enter_value(pilot, "margin_mib", "1.5G")
        await until(pilot, "◂ 1.5 GiB ▸")
        await enter_value(pilot, "args", "--spec-type ngram-mod")
        await until(pilot, "not forecast. What speculation gains")


async def test_typed_values_are_checked_and_secrets_never_shown(chat):
    async with opened("launch", TWO_CARDS, size=(160, 50)) as pilot:
        await enter_value(pilot, "port", "70000")
        await until(pilot, "not a valid setting")
        await type_in(pilot, "8082")
        await enter_value(pilot, "args", "--alias '[/] mine' --api-key hunter2 -ub 256")
        await enter_value(pilot, "env", "A='b c' HF_TOKEN=hf_hidden")
        await enter_value(pilot, "cache", "q8_0 q4_0")
        await until(pilot, "-ctv q4_0")
        assert shows(pilot.app, "--alias '[/] mine'")
        assert not any(secret in screen_text(pilot.app) for secret in ("hunter2", "hf_hidden"))
        await on_row(pilot, "parallel")
        await pilot.press("backspace")
        await on_row(pilot, "gpus")
        await pilot.press("enter", "right", "enter")
        await pilot.press("s")
        await until(pilot, lambda: load_profile("chat") != chat)
    saved = load_profile("chat")
    assert (saved.port, saved.value("ubatch"), saved.env, saved.parallel) == (
        8082,
        256,
        {"A": "b c"},
        None,
    )
    assert (saved.gpus, saved.tensor_split) == ((SLOW, FAST), ())
    assert key_path("chat").read_text() == "hunter2\n"


def test_every_stepping_row_goes_there_and_back(chat):
    chat = chat.replace(tensor_split=(20, 13), batch=2048, ubatch=512, threads=4, margin_mib=1024)
    chat = chat.replace(temperature=0.1, top_k=10, repeat_penalty=1.1, presence_penalty=0.5)
    outlook = outlook_of(chat, TWO_CARDS, probe=False)
    for row in rows_for(chat, outlook, TWO_CARDS):
        if row.steps and row.key != "build":
            less = chat.changed(**stepped(row, -1, chat, outlook))
            assert less != chat, row
            assert less.changed(**stepped(row, 1, less, outlook)) == chat, row


def test_the_form_has_every_key_of_a_profile(chat):
    rows = [row for row in rows_for(chat, Outlook(), TWO_CARDS) if row.key != HEADING]
    keys = {key for row in rows for key in defaults(row.key)}
    assert set(KEYS) - keys == {"format", "model", "hf"}  # the picker's


async def test_a_preset_and_a_new_key_are_picked_from_lists(chat):
    async with opened("launch", TWO_CARDS) as pilot:
        await on_row(pilot, "context")
        await pilot.press("enter")
        await until(pilot, "128k 65,536 for each slot fits with another split")
        await pilot.press("down", "enter")
        await on_row(pilot, "api_key_file")
        await pilot.press("enter", "enter")
        await until(pilot, "Copied the new key")
        assert tab_of(pilot).profile.context == 4096
        assert key_path("chat").read_text().strip() == pilot.app.clipboard


async def test_edits_are_never_lost_silently(chat):
    create_profile("other", chat)
    async with opened("launch", TWO_CARDS) as pilot:
        await on_row(pilot, "context")
        await pilot.press("left", "escape", "down")
        await until(pilot, "*chat")
        profile_path("chat").write_text(profile_path("chat").read_text() + "threads = 3\n")
        tab_of(pilot).shown()
        await until(pilot, lambda: tab_of(pilot).profiles.saved["chat"].threads)
        await pilot.press("q")
        await until(pilot, "Unsaved edits to chat")
        await pilot.press("enter")
        await until(pilot, lambda: load_profile("chat").context == 16384)
    assert load_profile("chat").threads == 3


async def test_a_broken_profile_is_explained_and_can_be_mended(chat):
    profile_path("bad").write_text('modle = "[/]m.gguf"\n')
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "Did you mean model?")
        await pilot.press("o")
        await until(pilot, "ctrl+s saves it")
        pilot.app.focused.text = 'model = "/absent/[/]m.gguf"\n'
        await pilot.press("ctrl+s")
        await until(pilot, "✗ There is no model file at /absent/[/]m.gguf")


async def test_duplicate_export_and_remove(chat):
    async with opened("launch", TWO_CARDS) as pilot:
        for sight, keys in (
            ("Memory (", "D"),
            ("chat-2", "enter"),
            ("─ chat-2 ─", "E enter"),
            ("#!/", "escape c"),
            ("The exact command", "c escape delete"),
            ("Remove the profile chat-2", "y"),
        ):
            await until(pilot, sight)
            await pilot.press(*keys.split())
        await until(pilot, lambda: profile_names() == ["chat"])
        assert "-c 32768 -np 2" in pilot.app.clipboard


async def test_the_picker_takes_a_folder_a_path_or_a_repository(chat, tmp_path, monkeypatch):
    without_usual_folders(monkeypatch, tmp_path)
    seeing = write_model(tmp_path / "disk/[seeing].gguf")
    projector = write_projector(tmp_path / "disk/mmproj-F16.gguf")
    async with opened("launch", TWO_CARDS) as pilot:
        tab = tab_of(pilot)
        await on_row(pilot, "model")
        await pilot.press("enter")
        await until(pilot, "None found")
        await type_in(pilot, projector)
        await until(pilot, "is a projector, not a model")
        await type_in(pilot, tmp_path / "disk")
        await until(pilot, "With the projector mmproj-F16.gguf")
        await pilot.press("enter")
        await until(pilot, lambda: tab.profile.model == str(seeing))
        assert tab.profile.mmproj == str(projector)
        await pilot.press("enter")
        await until(pilot, "Type to search")
        await type_in(pilot, "org/repo:Q4_K_M")
        await until(pilot, "cannot be reached")
        await pilot.press("ctrl+l")
        await until(pilot, "org/repo:Q4_K_M fetched at launch")
        assert (tab.profile.model, tab.profile.mmproj) == (None, None)
    assert load_preferences().model_folders == (str(tmp_path / "disk"),)


async def test_an_imported_command_brings_its_binary_and_a_launch_can_be_cancelled(tmp_path):
    server = miniature.ready_server(tmp_path / "old", fault="never-ready")
    command = f"{server} -m {write_model(tmp_path / 'm.gguf')} \\\n  -c 4096 --port {spare_port()}"
    async with opened("launch") as pilot:
        await until(pilot, "i Import your own")
        await pilot.press("i", "enter")
        await until(pilot, "None of it is run")
        pilot.app.focused.text = command
        for key, sight in (
            ("ctrl+s", "Name the profile"),
            ("enter", "Adopt that as a build"),
            ("y", "Adopted"),
        ):
            await pilot.press(key)
            await until(pilot, sight)
        assert [load_profile("m").build] == build_names()
        await pilot.press("l")
        await until(pilot, "Loading m on build")
        await pilot.press("x")
        await until(pilot, "Cancelled")
    assert servers.list_servers() == []


async def test_one_of_a_files_several_servers_is_imported(tmp_path):
    script = tmp_path / "start both.sh"
    script.write_text(
        "llama-server -m /models/a.gguf --port 8091 &\nllama-server -m /models/b.gguf --port 8092\n"
    )
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "No profiles yet")
        await pilot.press("i", "down", "enter")
        await type_in(pilot, script)
        await until(pilot, "Which of its servers?")
        await pilot.press("down", "enter")
        await until(pilot, "Name the profile")
        await type_in(pilot, "second")
        await until(pilot, "─ second ─")
    assert (load_profile("second").model, load_profile("second").port) == ("/models/b.gguf", 8092)


async def test_a_running_server_is_imported_and_stopped_from_here(tmp_path, monkeypatch):
    launch = miniature_launch(tmp_path, name="chat")
    with running(launch) as server:
        # Other tests' servers are in the process table too.
        ours = [one for one in running_servers() if one[0] == server.pid]
        monkeypatch.setattr("llamakiln.transfer.importing.running_servers", lambda: ours)
        async with opened("launch") as pilot:
            await until(pilot, "No profiles yet")
            await pilot.press("i", "end", "enter")
            await until(pilot, f"{server.pid} ")
            await pilot.press("enter")
            await until(pilot, "Name the profile")
            await type_in(pilot, "chat")
            await until(pilot, "Adopt that as a build")
            await pilot.press("n")
            await until(pilot, "x Stop")
            await pilot.press("x", "y")
            await until(pilot, lambda: not servers.list_servers())
    assert (load_profile("chat").port, load_profile("chat").context) == (launch.port, 4096)


async def test_eight_cards_fit_a_small_terminal(chat):
    card = TWO_CARDS.gpus[0]
    machine = TWO_CARDS.replace(gpus=[card.replace(index=i, uuid=f"GPU-{i}") for i in range(8)])
    profile_path("chat").write_text(f'model = "{chat.model}"\ncontext = 4096\n')
    async with opened("launch", machine) as pilot:
        await until(pilot, "GPU 7 (RTX 5060 Ti)")
        assert shows(pilot.app, "z shows them in full")  # the lowest border
        await on_row(pilot, "share")
        await pilot.press("right")
        await until(pilot, "CUDA0 ◂ 6 ▸")
        assert sum(tab_of(pilot).profile.tensor_split) == 33
