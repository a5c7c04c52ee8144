import shutil
from pathlib import Path

import pytest

from llamakiln.findings import BadInput
from llamakiln.llamacpp.files import downloaded_model
from llamakiln.models import library
from llamakiln.models.library import add_folder, find_models, index_path, remove_folder
from llamakiln.models.model import projector_mismatch, read_model
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.documents import try_read
from support.models import without_usual_folders, write_model, write_projector, write_shards

FORMATS = Path(__file__).parents[1] / "data" / "formats"


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    without_usual_folders(monkeypatch, tmp_path)
    return tmp_path


def in_hub(user, name):
    repository = user / ".cache/huggingface/hub/models--org--repo"
    blob = write_model(repository / "blobs" / str(abs(hash(name))))
    link = repository / "snapshots/abc" / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(blob)
    return link


def test_models_are_found_in_every_usual_place_once(user):
    in_hub(user, "hub.gguf")
    write_model(user / ".cache/llama.cpp/flat.gguf")
    write_model(user / ".lmstudio/models/org/repo/studio.GGUF")
    own = write_model(user / "disk/deep/er/[own] 模型.gguf")
    (user / "disk/loop").symlink_to(user / "disk")
    (user / "models").mkdir()
    (user / "models/again.gguf").symlink_to(own)
    (user / "models/dangling.gguf").symlink_to(user / "nothing")
    add_folder("~/disk")
    assert [m.stem for m in find_models().models] == ["[own] 模型", "flat", "hub", "studio"]
    remove_folder(user / "disk")
    assert find_models().models[0].stem == "again"


def test_shards_are_one_model(user):
    shards = write_shards(user / "models", "big")
    (model,) = find_models().models
    assert (model.stem, model.files) == ("big", tuple(shards))
    assert model.size_bytes == sum(shard.stat().st_size for shard in shards)
    assert model.parameters == read_model(write_model(user / "whole.gguf")).parameters


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda shards: shards[1].unlink(), "missing 1 of its 3 shards"),
        (lambda shards: shards[0].unlink(), "shard 2 of 3; llama.cpp needs the first"),
        (lambda shards: shutil.copy(shards[1], shards[2]), "do not belong together"),
        (lambda shards: shards[2].write_bytes(b"GGUF"), "00003-of-00003.gguf is truncated"),
    ],
)
def test_a_spoilt_set_of_shards_is_one_finding_and_hides_nothing(user, spoil, words):
    shards = write_shards(user / "models", "big")
    write_model(user / "models/sound.gguf")
    assert len(find_models().models) == 2
    spoil(shards)
    found = find_models()
    assert [model.stem for model in found.models] == ["sound"]
    (finding,) = found.broken.values()
    assert words in finding.message


def test_a_renamed_shard_is_refused(user):
    first = write_shards(user, "big")[0].rename(user / "renamed.gguf")
    with pytest.raises(BadInput, match="first of 3 shards, but is not named so"):
        read_model(first)


def test_projectors_pair_by_width_and_name(user):
    for name in ("eye-7b-Q4_K_M", "blind-7b-Q4_K_M", "repo/vision-Q8_0"):
        write_model(user / f"models/{name}.gguf")
    write_model(user / "models/repo/wide.gguf", width=1024)
    write_shards(user / "models/repo/Q4_0", "vision-Q4_0")
    for name in ("mmproj-eye-7b-f16", "repo/mmproj-F32", "repo/mmproj-F16"):
        write_projector(user / f"models/{name}.gguf")
    assert {m.stem: m.projector and m.projector.stem for m in find_models().models} == {
        "eye-7b-Q4_K_M": "mmproj-eye-7b-f16",
        "blind-7b-Q4_K_M": None,
        "vision-Q8_0": "mmproj-F16",
        "vision-Q4_0": "mmproj-F16",
        "wide": None,
    }


def test_a_projector_is_called_wrong_only_on_proof(user):
    model = read_model(write_model(user / "m.gguf"))

    def severity(name, **shape):
        finding = projector_mismatch(model, read_model(write_projector(user / name, **shape)))
        return finding and finding.severity

    assert severity("right.gguf") is None
    assert severity("wrong.gguf", width=640) == "error"
    assert severity("misstated.gguf", stated=768) == "warning"
    assert "not a projector" in projector_mismatch(model, model).message


def test_only_changed_files_are_read_again(user, monkeypatch):
    write_model(user / "models/a.gguf")
    changing = write_model(user / "models/b.gguf")
    find_models()
    read = []
    monkeypatch.setattr(library, "read_model", lambda path: read.append(path) or read_model(path))
    write_model(changing, layers=6)
    assert [model.layers for model in find_models().models] == [4, 6]
    assert read == [changing]


@pytest.mark.parametrize(("text", "replaced"), [("{not json", True), ('{"format": 2}', False)])
def test_an_unusable_index_is_no_obstacle(user, text, replaced):
    write_model(user / "models/a.gguf")
    index_path().parent.mkdir()
    index_path().write_text(text)
    assert len(find_models().models) == 1
    assert (index_path().read_text() != text) == replaced


def test_the_first_format_of_the_index_opens():
    index_path().parent.mkdir()
    shutil.copy(FORMATS / "model-index-1.json", index_path())
    (entry,) = try_read(index_path(), library._Index).entries
    assert (entry.model.path, entry.model.architecture) == (Path("/models/small.gguf"), "llama")


def downloaded(repository, file=None):
    return downloaded_model(Profile(hf=repository, args=("-hff", file) if file else ()).settings)


def test_a_model_that_lacks_a_shard_is_not_downloaded(user):
    shards = write_shards(in_hub(user, "m-Q8_0.gguf").parent, "m-Q5_0")
    assert downloaded("org/repo:Q5_0") == shards[0]
    shards[2].unlink()
    assert downloaded("org/repo:Q5_0") is None


def test_a_repository_resolves_as_llama_cpp_resolves_it(user):
    files = {tag: in_hub(user, f"m-{tag}.gguf") for tag in ("BF16", "F16", "Q4_K_M")}
    in_hub(user, "a-mmproj-F16.gguf")
    assert downloaded("org/repo") == files["Q4_K_M"]
    assert downloaded("org/repo:f16") == files["F16"]
    assert downloaded("org/repo:Q2_K") is None
    assert downloaded("../*") is None


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "dspark", "mtp"])
def test_a_repositorys_draft_is_not_its_model(user, kind):
    in_hub(user, f"{kind}-m-Q4_K_M.gguf")
    assert downloaded("org/repo") is None
    model = in_hub(user, "m-Q4_K_M.gguf")
    assert downloaded("org/repo:Q4_K_M") == model


def test_a_named_file_and_the_newest_snapshot_win(user):
    old, other = in_hub(user, "m-Q4_K_M.gguf"), in_hub(user, "other.gguf")
    assert downloaded("org/repo", file="other.gguf") == other
    assert downloaded("org/repo", file="absent.gguf") is None
    new = write_model(old.parents[1] / "zz" / old.name)
    (old.parents[2] / "refs").mkdir()
    (old.parents[2] / "refs/main").write_text("zz")
    assert downloaded("org/repo") == new


def test_a_projector_above_a_quants_folder_is_paired_in_and_out_of_the_library(user):
    snapshot = user / ".cache/huggingface/hub/models--org--repo/snapshots/a"
    path = write_model(snapshot / "Q8_0/m-Q8_0.gguf")
    projector = write_projector(snapshot / "mmproj-F16.gguf")
    (model,) = find_models().models
    assert model.projector == library.with_projector(read_model(path)).projector == projector
