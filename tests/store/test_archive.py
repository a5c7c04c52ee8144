import gzip
import io
import json
import random
import tarfile
import threading

import pytest

from llamakiln.findings import BadInput, Cancelled, Refused
from llamakiln.machine.model import Toolkit
from llamakiln.store import builds, results
from llamakiln.store.adopt import adopt
from llamakiln.store.archive import export_build, import_build
from support.builds import WITH_BLACKWELL, files_in, stored
from support.machines import described_machine


@pytest.fixture
def archive(tmp_path):
    path = export_build(stored("b"), tmp_path)
    builds.remove_build("b")
    return path


def member(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def repack(archive, change):
    with tarfile.open(archive) as tar:
        members = [(info, tar.extractfile(info).read()) for info in tar]
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for info, content in change(members):
            tar.addfile(info, io.BytesIO(content))


def assert_refused_whole(archive, words=""):
    with pytest.raises(BadInput, match=words or None):
        import_build(archive)
    assert files_in(builds.builds_dir()) == {}
    assert builds.current_name() is None


def test_a_build_travels_with_its_log_and_its_results(tmp_path):
    build = stored("b")
    build.log.write_text("[1/1] Linking\n")
    results.mark(build, described_machine("rtx5090"), "planned")
    before = files_in(build.path)
    archive = export_build(build, tmp_path)
    builds.remove_build("b")
    assert files_in(import_build(archive).path) == before


def test_links_between_libraries_survive(tmp_path):
    build = stored("b")
    (build.bin / "alias.so").symlink_to("llama-server")
    manifest = build.manifest.replace(links={"bin/alias.so": "llama-server"})
    (build.path / "manifest.json").write_text(manifest.model_dump_json())
    copy = import_build(export_build(builds.get_build(), tmp_path), "copy")
    assert (copy.bin / "alias.so").resolve() == copy.server.resolve()


def test_the_toolkit_here_stands_in_for_the_one_that_built_it(tmp_path):
    archive = export_build(stored("b", backend=WITH_BLACKWELL), tmp_path)
    toolkits = [
        Toolkit(version=version, nvcc=tmp_path / "nvcc", library_dirs=[tmp_path / version])
        for version in ("12.9", "13.1")
    ]
    build = import_build(archive, "c", described_machine("rtx5090").replace(toolkits=toolkits))
    assert build.manifest.library_dirs == (tmp_path / "13.1",)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ([member("b/../../escaped", b"x")], "leaves its folder"),
        ([member("{outside}/escaped", b"x")], "leaves its folder"),
        ([member("b/bin/out", type=tarfile.SYMTYPE, linkname="{outside}")], "may lead out"),
        ([member("b/bin/up", type=tarfile.SYMTYPE, linkname="..")], "may lead out"),
        ([member("b/build.log", type=tarfile.SYMTYPE, linkname="x")], "may lead out"),
        ([member("b/bin/x", type=tarfile.SYMTYPE, linkname="y"), member("b/bin/x/z")], "twice"),
        ([member("b/bin/hard", type=tarfile.LNKTYPE, linkname="../x")], "not an ordinary file"),
        ([member("b/bin/pipe", type=tarfile.FIFOTYPE)], "not an ordinary file"),
        ([member("b/bin/llama-server", b"another")], "twice"),
        ([member("b/bin/libggml-stray.so", b"x")], "was added"),
        ([member("other/file", b"x")], "exactly one"),
        ([member("b/machines.json", b"[")], "records are not valid"),
        ([member("b/" + "n" * 2_000_000)], "too long"),
    ],
)
def test_an_archive_with_an_unsafe_member_is_refused_whole(archive, tmp_path, extra, words):
    for info, _ in extra:
        info.name = info.name.replace("{outside}", str(tmp_path))
        info.linkname = info.linkname.replace("{outside}", str(tmp_path))
    repack(archive, lambda members: members + extra)
    assert_refused_whole(archive, words)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format": 2}, "newer llamakiln"),
        ({"name": "../up"}, "cannot be the name"),
        ({"referenced_server": "/bin/true"}, "does not hold"),
        ({"files": {"../../config/settings.toml": "0"}}, "does not hold"),
        ({"files": {}}, "was added"),
        ({"created": "0001-01-01T00:00:00Z"}, "not valid"),
    ],
)
def test_a_manifest_that_does_not_describe_the_archive_is_refused(archive, changes, words):
    def rewrite(members):
        for info, content in members:
            is_manifest = info.name == "b/manifest.json"
            text = json.dumps(json.loads(content) | changes).encode() if is_manifest else content
            yield member(info.name, text)

    repack(archive, rewrite)
    assert_refused_whole(archive, words)


def test_a_changed_or_missing_binary_is_refused(archive):
    repack(archive, lambda members: [member(members[0][0].name, b"swapped"), *members[1:]])
    assert_refused_whole(archive, "has changed")
    repack(archive, lambda members: members[1:])
    assert_refused_whole(archive, "does not hold")


def test_damage_anywhere_is_refused_whole(archive):
    sound, chance = archive.read_bytes(), random.Random(4)
    after_the_header = range(10, len(sound))
    for place in [*chance.sample(after_the_header, 15), *after_the_header[-8:]]:
        archive.write_bytes(sound[:place] + bytes([sound[place] ^ 0x55]) + sound[place + 1 :])
        assert_refused_whole(archive)
        archive.write_bytes(sound[:place])
        assert_refused_whole(archive)
    for content in (b"", b"notes", gzip.compress(b"notes"), gzip.compress(bytes(10240))):
        archive.write_bytes(content)
        assert_refused_whole(archive)


def test_a_taken_name_is_never_overwritten(archive):
    before = files_in(stored("b", "crash").path)
    with pytest.raises(Refused, match="already exists"):
        import_build(archive)
    assert files_in(builds.get_build("b").path) == before


def test_export_leaves_no_file_unless_it_is_whole_and_true(tmp_path):
    build, cancel = stored("b"), threading.Event()
    cancel.set()
    with pytest.raises(Cancelled):
        export_build(build, tmp_path, cancel=cancel)
    build.server.write_bytes(b"altered")
    with pytest.raises(Refused, match="no longer what its manifest says"):
        export_build(build, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_packages_build_cannot_be_exported(tmp_path, lab):
    with pytest.raises(Refused, match="belongs to a package"):
        export_build(adopt(lab("server-apr"), "packaged"), tmp_path)
