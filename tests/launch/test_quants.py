"""The table of quants, and the same figures from `fit` and from a profile before its download."""

import json
import shutil
from types import SimpleNamespace

import pytest

from llamakiln.launch.ahead import profile_for
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile
from llamakiln.toolbox.documents import write_document
from support.builds import stored
from support.cli import ask, call
from support.hub import QUANTS, write_quant
from support.machines import machine_file
from support.models import write_gguf, write_model, write_projector, write_shards

TWO_CARDS = ("--machine", machine_file("two-cards"))
USUAL = ["Q2_K", "IQ3_XXS", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "BF16"]


def table(*arguments, name="org/m"):
    return {row["quant"]: row for row in ask("hub", "quants", name, *(arguments or TWO_CARDS))}


def recommended(rows):
    return [(name, row["why"]) for name, row in rows.items() if row["recommended"]]


def one_card(tmp_path, gib, ram_gib=64):
    machine = json.loads(machine_file("rtx5090").read_text())
    machine["gpus"][0] |= {"memory_mib": gib * 1024, "free_mib": gib * 1024 - 300}
    machine["system"]["memory_mib"] = ram_gib * 1024
    (tmp_path / "machine.json").write_text(json.dumps(machine))
    return "--machine", tmp_path / "machine.json"


def build_that_knows(*architectures):
    build = stored("b")
    manifest = build.manifest.replace(origin="built", model_architectures=architectures)
    write_document(build.path / "manifest.json", manifest)


def figures(fit):
    return {key: fit[key] for key in ("fits", "context", "speed", "gave_up")}


def test_every_quant_is_listed_by_size_with_the_figures_of_its_own_file(hub):
    folder = hub.add("org/m").add_quants("32B", tokens=5000).folder
    rows = table()
    assert set(rows) == set(QUANTS)
    sizes = [row["bytes"] for row in rows.values()]
    assert sizes == sorted(path.stat().st_size for path in folder.iterdir())
    for name in ("IQ2_M", "UD-Q4_K_XL", "Q8_0"):
        of_the_file = ask("fit", folder / f"model-{name}.gguf", "--prefer", "balanced", *TWO_CARDS)
        assert figures(rows[name]) == figures(of_the_file)
    assert not hub.cache.exists()


def test_at_a_given_context(hub):
    folder = hub.add("org/m").add_quants("70B", ["Q2_K", "BF16"]).folder
    rows = table("--context", "8k", *TWO_CARDS)
    of_the_file = ask("fit", folder / "model-Q2_K.gguf", "--context", "8k", *TWO_CARDS)
    assert figures(rows["Q2_K"]) == figures(of_the_file)
    assert (rows["Q2_K"]["context"], rows["BF16"]["fits"]) == (8192, False)
    assert rows["BF16"]["speed"]["generation_tps"] > 0
    hub.requests.clear()
    assert "context" in call("hub", "quants", "org/m", "--context", "lots", status=2).stderr
    assert hub.requests == []


@pytest.mark.parametrize(
    ("shape", "gib", "ram_gib", "quant", "why"),
    [
        ("8B", 32, 64, "Q8_0", "BF16 is slower for no gain"),
        ("32B", 24, 64, "IQ4_XS", "Q4_K_M would be partly on the CPU"),
        ("32B", 18, 64, "Q3_K_M", "times as fast as IQ4_XS, at some cost in accuracy"),
        ("70B", 8, 28, "Q3_K_M", "the largest that fits. At 3.7 bits it loses accuracy"),
        ("70B", 8, 64, "Q4_K_M", "It will be slow here"),
    ],
)
def test_the_recommendation_and_its_reason(hub, tmp_path, shape, gib, ram_gib, quant, why):
    hub.add("org/m").add_quants(shape, USUAL)
    ((name, reason),) = recommended(table(*one_card(tmp_path, gib, ram_gib)))
    assert (name, why in reason) == (quant, True), reason


def test_where_nothing_fits_nothing_is_recommended_or_fetched_unasked(hub):
    hub.add("org/m").add_quants("70B", ["Q8_0", "BF16"], layers=1000)
    assert recommended(table()) == []
    assert "Even the smallest, Q8_0, does not fit" in call("hub", "quants", "org/m").stdout
    finding = ask("hub", "get", "org/m", status=1)["findings"][0]
    assert finding["cause"] == "quant-unsuited"
    assert finding["fix"].endswith("hub get org/m:Q8_0")


def test_what_llama_cpp_could_not_load_is_shown_and_not_recommended(hub):
    folder = hub.add("org/m").add_quants("tiny", ["Q4_K_M", "Q6_K"]).folder
    forks = folder / "model-Q6_K.gguf"
    entry = b"token_embd.weight" + (2).to_bytes(4, "little")
    data = bytearray(forks.read_bytes())
    data[data.index(entry) + len(entry) + 16] = 140
    forks.write_bytes(data)
    write_quant(folder / "other-Q8_0.gguf", "Q8_0", "tiny", architecture="newer")
    write_gguf(folder / "lora-F16.gguf", "llama", {"general.type": "adapter"}, {})
    write_shards(folder, "uploading-Q5_0")[1].unlink()
    build_that_knows("llama")
    rows = table()
    assert {name: row["known_to_build"] for name, row in rows.items()} == {
        "F16": None,
        "Q4_K_M": True,
        "Q6_K": True,
        "Q8_0": False,
    }
    assert [name for name, _ in recommended(rows)] == ["Q4_K_M"]
    said = call("hub", "quants", "org/m", *TWO_CARDS).stdout
    for words in (
        "needs a fork",
        "✗ newer",
        "Build b does not know newer",
        "! lora-F16.gguf is an",
    ):
        assert words in said


@pytest.fixture
def rich(hub):
    """Shards in folders, with projectors and drafts above them."""
    folder = hub.add("org/m").folder
    write_shards(folder / "Q5_0", "m-Q5_0")
    write_shards(folder / "BF16", "m-BF16", 2, layers=8)
    write_projector(folder / "mmproj-Q8_0.gguf", mib=2)
    write_projector(folder / "mmproj-F16.gguf", mib=3)
    write_quant(folder / "eagle3-m-Q8_0.gguf", "Q8_0", "tiny")
    (folder / "imatrix.gguf").write_text("not a model")
    return folder


def test_shards_are_one_model_and_companions_are_paired(rich):
    rows = table()
    assert {name: (len(row["files"]), row["projector"]["file"]) for name, row in rows.items()} == {
        "Q5_0": (3, "mmproj-Q8_0.gguf"),
        "BF16": (2, "mmproj-F16.gguf"),
    }
    assert rows["Q5_0"]["bytes"] == sum(one.stat().st_size for one in rich.glob("Q5_0/*"))
    assert rows["Q5_0"]["draft"]["file"] == "eagle3-m-Q8_0.gguf"


@pytest.mark.parametrize("args", [(), ("--no-mmproj",), ("--spec-type", "draft-eagle3")])
def test_a_profile_has_the_same_figures_before_its_download_as_after(hub, rich, args):
    create_profile("p", Profile(hf="org/m:Q5_0", context=8192, args=args))
    before = ask("fit", "p", *TWO_CARDS)
    assert not hub.cache.exists()
    call("hub", "get", "org/m:Q5_0", "--draft")
    hub.go_offline()
    assert ask("fit", "p", *TWO_CARDS) == before
    files = {(): "mmproj-Q8_0.gguf", ("--spec-type",): "eagle3-m-Q8_0.gguf"}
    own = {"mmproj": str(rich / files[()])} if "--no-mmproj" not in args else {}
    own |= {"draft_model": str(rich / files[args[:1]])} if len(args) == 2 else {}
    model = str(rich / "Q5_0/m-Q5_0-00001-of-00003.gguf")
    create_profile("by-path", Profile(model=model, context=8192, args=args, **own))
    assert ask("fit", "by-path", *TWO_CARDS)["devices"] == before["devices"]


def test_fit_takes_a_name_or_a_link_and_agrees_with_the_table(hub, rich):
    link = f"{hub.url}/org/m/blob/main/Q5_0/m-Q5_0-00002-of-00003.gguf"
    for name in ("org/m:Q5_0", link, f"{hub.url}/org/m/tree/main/Q5_0"):
        fit = ask("fit", name, "--prefer", "balanced", *TWO_CARDS)
        assert (figures(fit), fit["argv"][:2]) == (figures(table()["Q5_0"]), ["-hf", "org/m:Q5_0"])
    call("hub", "get", "org/m:Q5_0")
    assert ask("fit", "org/m:Q5_0", "--prefer", "balanced", *TWO_CARDS)["devices"] == fit["devices"]


def test_a_file_that_no_tag_reaches_is_named_by_its_path(hub):
    folder = hub.add("org/m").add_quants("tiny", ["Q8_0"]).folder
    write_quant(folder / "old/model-Q8_0.gguf", "Q8_0", "tiny", layers=3)
    assert list(table()) == ["Q8_0", "old/model-Q8_0.gguf"]
    assert profile_for("org/m:old/model-Q8_0.gguf").args == ("-hff", "old/model-Q8_0.gguf")
    assert ask("fit", "org/m:old/model-Q8_0.gguf", *TWO_CARDS)["devices"][0]["layers"] == 4
    assert "/old/" in ask("hub", "get", "org/m:old/model-Q8_0.gguf")["path"]


def test_a_fit_that_the_hub_cannot_serve_keeps_its_cause_and_adds_the_hubs(
    hub, tmp_path, monkeypatch
):
    create_profile("p", Profile(hf="org/absent"))
    for name, first in (("p", "model-not-downloaded"), ("org/absent:Q8_0", "model-file-missing")):
        causes = [one["cause"] for one in ask("fit", name, status=2)["findings"]]
        assert causes == [first, "repository-missing"]
    hub.requests.clear()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    for path in ("private/typo", "elsewhere/typo.gguf", "a/b/c"):
        assert "There is no model file" in call("fit", path, status=2).stderr
    assert hub.requests == []


def test_a_launch_is_checked_by_the_header_and_only_when_asked(hub, nvml):
    nvml("two-cards")
    build_that_knows("llama")
    hub.add("org/m").add_quants("70B", ["Q8_0"], architecture="qwen3")
    call("profile", "new", "p", "--hf", "org/m:Q8_0")
    for command in ("profile show p", "profile list", "run p --dry-run", "models"):
        call(*command.split())
    assert hub.requests == []
    found = {one["cause"]: one for one in ask("profile", "check", "p", status=1)["findings"]}
    assert "qwen3, the architecture of model-Q8_0." in found["model-arch-unknown"]["message"]
    assert "first: 69.8 GiB" in found["model-not-downloaded"]["message"]

    hub.requests.clear()
    call("profile", "new", "off", "--hf", "org/other", "--", "--offline")
    call("profile", "check", "off", status=(0, 1))
    assert hub.requests == []


def test_a_check_goes_on_without_the_hub(hub):
    stored("b")
    create_profile("p", Profile(hf="org/m"))
    hub.go_offline()
    found = {one["cause"]: one["severity"] for one in ask("profile", "check", "p")["findings"]}
    assert (found["hub-unreachable"], found["model-not-downloaded"]) == ("warning", "note")


def test_a_new_profile_is_fitted_before_its_download(hub, nvml):
    nvml("two-cards")
    hub.add("org/m").add_quants("32B", ["Q4_K_M"])
    call("profile", "new", "p", "--hf", "org/m", "--fit")
    profile = load_profile("p")
    assert (profile.model, profile.gpu_layers) == (None, "all")
    assert profile.context == table("--build", "current")["Q4_K_M"]["context"]


def test_a_download_ends_in_the_profile_that_the_table_promised(hub, rich, nvml):
    nvml("two-cards")
    ((name, _),) = recommended(rows := table("--build", "current"))
    said = call("hub", "get", "org/m")
    assert f"{name} is recommended" in said.stderr
    assert "llamakiln profile new m-" in said.stderr
    answer = ask("hub", "get", "org/m", "--profile", "chat")
    profile = load_profile("chat")
    assert (profile.model, profile.mmproj) == (answer["path"], answer["projector"])
    assert figures(ask("fit", "chat"))["speed"] == rows[name]["speed"]
    assert table("--build", "current")[name]["downloaded"]

    answer = ask("hub", "get", "org/m", "--draft", "--profile", "drafting")
    drafting = load_profile("drafting")
    assert (drafting.draft_model, "draft-eagle3" in drafting.args) == (answer["draft"], True)
    hub.requests.clear()
    assert "chat" in call("hub", "get", "org/m", "--profile", "chat", status=(1, 2)).stderr
    assert hub.requests == []


def test_a_projector_of_another_model_is_left_out_of_the_profile(hub):
    folder = hub.add("org/m").add_quants("tiny", ["Q8_0"]).folder
    write_projector(folder / "mmproj-F16.gguf", width=4096)
    assert ask("hub", "get", "org/m", "--profile", "p")["projector"] is None
    assert load_profile("p").mmproj is None


def test_local_models_get_the_same_figures(hub, nvml):
    nvml("two-cards")
    folder = hub.add("org/m").add_quants("8B", ["Q4_K_M"]).folder
    (local,), row = ask("models", folder, "--fit"), table("--build", "current")["Q4_K_M"]
    assert [local[key] for key in ("fits", "context", "speed")] == list(figures(row).values())[:3]
    assert "Fits with  tok/s" in call("models", folder, "--fit").stdout


def test_the_recommendation_is_of_the_repositorys_main_model(hub):
    repository = hub.add("org/m").add_quants("8B", ["Q4_K_M"], stem="m-8B")
    repository.add_quants("tiny", ["Q8_0"], stem="vocoder")
    assert [name for name, _ in recommended(table())] == ["Q4_K_M"]
    repository.add_quants("32B", ["Q5_K_M"], stem="m-32B").add_quants("8B", ["Q2_K"], stem="m-8B")
    assert [name for name, _ in recommended(table())] == ["Q4_K_M"]
    assert "another model: 33B" in call("hub", "quants", "org/m", *TWO_CARDS).stdout


def test_a_download_is_judged_first(hub, monkeypatch):
    build_that_knows("llama")
    hub.add("org/vast").add_quants("70B", ["BF16"], layers=1000)
    hub.add("org/new").add_quants("tiny", ["Q8_0"], architecture="qwen3")
    write_gguf(hub.add("org/flux").folder / "f-Q8_0.gguf", "flux", {}, {"w": ((32,), "F32")})
    assert ask("hub", "get", "org/vast", status=1)["findings"][0]["cause"] == "quant-unsuited"
    assert (
        "not a language model"
        in call("hub", "get", "org/flux:Q8_0", "--profile", "p", status=2).stderr
    )
    assert not hub.cache.exists()
    assert ask("hub", "get", "org/flux:Q8_0")["path"].endswith("/f-Q8_0.gguf")
    assert "! Build b does not know qwen3" in call("hub", "get", "org/new:Q8_0").stderr
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert "! With 4,096 tokens" in call("hub", "get", "org/vast:BF16", status=1).stderr


def test_an_embedding_model_is_offered_a_profile_that_embeds(hub):
    model = hub.add("org/m").folder / "m-F16.gguf"
    write_model(model, "qwen3", {"{arch}.pooling_type": 3}, context=512)
    assert "--starter embeddings" in call("hub", "get", "org/m").stderr
    call("hub", "get", "org/m", "--profile", "p")
    assert ("--embeddings" in load_profile("p").args, load_profile("p").context) == (True, 512)
