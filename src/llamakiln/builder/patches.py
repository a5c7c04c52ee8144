"""Patches, each applied whole or not at all: built in, a diff, a commit or a pull request."""

import difflib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llamakiln.builder.git import UNSHALLOW, Repository, checked_ref
from llamakiln.builder.git_command import run_git
from llamakiln.builder.lines import LATEST
from llamakiln.builder.source import Checkout, open_repository, source_from
from llamakiln.builder.toolkit_view import MATH_HEADER, ToolkitView, with_noexcept
from llamakiln.builder.tree import CUDA_SOURCES
from llamakiln.findings import BadInput, Finding, error, note
from llamakiln.machine.model import Toolkit
from llamakiln.store.manifest import GLIBC_PATCH, PDL_PATCH
from llamakiln.toolbox.files import decode, read_bytes, user_path
from llamakiln.toolbox.text import MIB, first_line, suggestion
from llamakiln.values import Value

PatchState = Literal["applies", "already-applied", "not-needed", "conflicts"]

_PDL_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+GGML_CUDA_USE_PDL\b", re.MULTILINE)

LARGEST_DIFF = 64 * MIB

_PULL_REQUEST = re.compile(r"(?i)(?:pr[:#\s-]*|#|https?://\S+/pull/)?([0-9]{1,6})(?:/\w*)?")
_COMMIT = re.compile(r"(?i)(?:(revert)|pick|cherry-pick|commit)[:\s]\s*(\S+)")


class PatchReport(Value):
    id: str
    state: PatchState
    detail: str = ""
    diff: str = ""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.diff.encode()).hexdigest()

    @property
    def mark(self) -> str:
        return {"applies": "ok", "conflicts": "error"}.get(self.state, "note")

    @property
    def summary(self) -> str:
        return f"{self.id}: {self.state.replace('-', ' ')}. {self.detail}".strip()


def unified_diff(name: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(
        old.splitlines(True), new.splitlines(True), f"a/{name}", f"b/{name}"
    )
    return "".join(lines)


def apply_diff(root: Path, patch_id: str, diff: str) -> PatchReport:
    """`diff` may hold surrogates for bytes that are not UTF-8, as os.fsdecode leaves them."""
    report = PatchReport(
        id=patch_id, state="applies", diff=os.fsencode(diff).decode(errors="replace")
    )
    if not diff.strip():
        return report.replace(state="already-applied", detail="It changes nothing.")
    file = root.with_name("patch.diff")
    file.write_bytes(os.fsencode(diff))
    complaints = []
    # As git writes paths, as plain diff does, and as an editor or a paste leaves the blanks.
    for options in (["-p1"], ["-p0"], ["-p1", "--ignore-whitespace"]):
        if "-p0" in options and "\n+++ b/" in diff:
            continue
        forward = run_git(root, "apply", *options, file)
        if forward.ok:
            return report
        if run_git(root, "apply", *options, "--reverse", "--check", file).ok:
            return report.replace(state="already-applied", detail="The source has this change.")
        complaints.append(first_line(forward.stderr).removeprefix("error: "))
    return report.replace(
        state="conflicts", detail=os.fsencode(complaints[0]).decode(errors="replace")
    )


def apply_change(
    root: Path, patch_id: str, repository: Repository, old: str, new: str
) -> PatchReport:
    """The change between two commits. Where the lines around it have moved on, it is merged."""
    report = apply_diff(root, patch_id, repository.diff(old, new))
    if report.state != "conflicts":
        return report
    names = repository.output("diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new)
    merged = {name: _merged(root, repository, old, new, name) for name in names.split("\0") if name}
    if None in merged.values():
        return report
    diffs = [unified_diff(name, _text(root / name), text or "") for name, text in merged.items()]
    return apply_diff(root, patch_id, "".join(diffs))


def _text(path: Path) -> str:
    return os.fsdecode(path.read_bytes()) if path.is_file() else ""


def _merged(root: Path, repository: Repository, old: str, new: str, name: str) -> str | None:
    """The file with the change merged in, or None on a conflict. An absent file is empty."""
    texts = [_text(root / name), repository.file_at(old, name), repository.file_at(new, name)]
    sides = [root.with_name(side) for side in ("ours", "base", "theirs")]
    for side, text in zip(sides, texts, strict=True):
        side.write_bytes(os.fsencode(text))
    merge = run_git(root, "merge-file", "--stdout", *sides)
    return merge.stdout if merge.ok else None


@dataclass(frozen=True)
class BuiltinPatch:
    summary: str
    wanted_when: str
    apply: Callable[[Path, Toolkit | None], PatchReport]


def _disable_pdl(root: Path, _toolkit: Toolkit | None) -> PatchReport:
    """Comments out the definition. Its guard spans two lines, and is best left alone."""
    files = (path for path in (root / CUDA_SOURCES).rglob("*.cu*") if path.is_file())
    sources = {path: path.read_bytes().decode("latin-1") for path in sorted(files)}
    defining = [path for path, text in sources.items() for _ in _PDL_DEFINITION.finditer(text)]
    report = PatchReport(id=PDL_PATCH, state="applies")
    if not any("GGML_CUDA_USE_PDL" in text for text in sources.values()):
        return report.replace(state="not-needed", detail="This source has no PDL.")
    if not defining:
        return report.replace(state="already-applied", detail="PDL is already off in this source.")
    if len(defining) > 1:
        detail = f"GGML_CUDA_USE_PDL is defined in {len(defining)} places, where one was expected."
        return report.replace(state="conflicts", detail=detail)
    path = defining[0]
    patched = _PDL_DEFINITION.sub(r"// \g<0>", sources[path])
    path.write_bytes(patched.encode("latin-1"))
    if any('"GGML_CUDA_PDL"' in text for text in sources.values()):
        detail = "This source can also do without it: set GGML_CUDA_PDL=0 in a profile's [env]."
        report = report.replace(detail=detail)
    return report.replace(diff=unified_diff(str(path.relative_to(root)), sources[path], patched))


def _glibc_math_headers(_root: Path, toolkit: Toolkit | None) -> PatchReport:
    """Only reports: the mirror is made with the rest of the toolkit's view."""
    report = PatchReport(id=GLIBC_PATCH, state="not-needed")
    header = ToolkitView(toolkit).math_header if toolkit else None
    if header is None:
        return report.replace(detail="This recipe uses no toolkit headers.")
    original = header.read_text(errors="replace")
    if diff := unified_diff(MATH_HEADER, original, with_noexcept(original)):
        detail = "It changes a private mirror of the toolkit's headers, never the toolkit."
        return report.replace(state="applies", diff=diff, detail=detail)
    return report.replace(detail="This toolkit already agrees with glibc.")


BUILTIN_PATCHES = {
    PDL_PATCH: BuiltinPatch(
        "compile without programmatic dependent launch",
        "PDL lets a kernel start before the last has ended, on RTX 50 and other recent cards. "
        "Leave it on unless the server crashes in ggml_cuda_kernel_can_use_pdl, or crashes only "
        "on such a card.",
        _disable_pdl,
    ),
    GLIBC_PATCH: BuiltinPatch(
        "let an older toolkit use glibc 2.41 or newer",
        "For the error that the exception specification of cospi or rsqrt is incompatible. "
        "llamakiln adds it by itself where it is needed.",
        _glibc_math_headers,
    ),
}
FORMS = f"{', '.join(BUILTIN_PATCHES)}, a diff file, pick:COMMIT, revert:COMMIT or pr:NUMBER"


def patch_id(typed: str) -> str:
    """The one spelling that recipes hold. A diff file is checked here and now."""
    text = typed.strip()
    if text in BUILTIN_PATCHES:
        return text
    if not user_path(text).is_file():
        if request := _PULL_REQUEST.fullmatch(text):
            return f"pr:{int(request[1])}"
        if commit := _COMMIT.fullmatch(text):
            return f"{'revert' if commit[1] else 'pick'}:{checked_ref(commit[2])}"
        if re.fullmatch(r"[0-9a-f]{7,40}", text):
            return f"pick:{text}"
        fix = suggestion(text, BUILTIN_PATCHES) or f"A patch is one of: {FORMS}."
        raise BadInput("patch-unknown", f"There is no patch or diff file named {text}.", fix)
    _readings(user_path(text))
    return str(user_path(text))


def apply_patches(
    ids: Iterable[str], checkout: Checkout, toolkit: Toolkit | None
) -> Iterator[PatchReport]:
    """In order. One that conflicts changes nothing, and the rest are still tried."""
    for one in ids:
        if one in BUILTIN_PATCHES:
            yield BUILTIN_PATCHES[one].apply(checkout.root, toolkit)
        elif one.startswith(("pr:", "pick:", "revert:")):
            yield apply_change(checkout.root, one, *_change(one, checkout))
        else:
            reports = (apply_diff(checkout.root, one, diff) for diff in _readings(Path(one)))
            first = next(reports)
            yield first if first.state != "conflicts" else next(reports, first)


def conflicts_in(reports: Iterable[PatchReport]) -> list[Finding]:
    fix = "Update it for this source, leave it out, or build the ref that it was made for."
    return [
        error("patch-conflicts", f"The patch {report.id} conflicts.", fix, report.detail)
        for report in reports
        if report.state == "conflicts"
    ]


def _readings(path: Path) -> list[str]:
    """The diff as clean text, and byte for byte, in case the source itself has odd bytes."""
    raw = read_bytes(path, "diff", LARGEST_DIFF)
    clean = decode(raw)
    if not re.search(r"^(@@ -[0-9]|diff --git )", clean, re.MULTILINE):
        raise BadInput("patch-invalid", f"{path} is not a diff.", "Make one with: git diff > FILE")
    return list(dict.fromkeys([clean.removesuffix("\n") + "\n", os.fsdecode(raw)]))


def _change(patch: str, checkout: Checkout) -> tuple[Repository, str, str]:
    """The repository that holds it, and the commits before and after."""
    kind, _, name = patch.partition(":")
    if kind == "pr":
        return _pull_request(name, _upstream(patch, checkout))
    own = checkout.repository
    repository = own if own and not own.url and own.commit_of(name) else _upstream(patch, checkout)
    commit = repository.resolve(name)
    parent = repository.commit_of(f"{commit}^")
    if parent is None:
        message = f"{name} has no parent in {repository.label}, so it is not a change."
        raise BadInput("patch-invalid", message, UNSHALLOW)
    return (repository, commit, parent) if kind == "revert" else (repository, parent, commit)


def _upstream(patch: str, checkout: Checkout) -> Repository:
    """An archive has no history of its own, so it borrows that of the default source."""
    repository = checkout.repository or open_repository(source_from())
    if repository is None:
        message = f"The patch {patch} needs a source with git history."
        raise BadInput(
            "patch-invalid", message, "Name a git URL or a checkout, or use a diff file."
        )
    return repository.upstream() or repository


def ref_for_requests(ids: Iterable[str], repository: Repository) -> tuple[str, Finding] | None:
    """Where a pull request builds on later work than the latest has, the first ref that has it."""
    numbers = [one.removeprefix("pr:") for one in ids if one.startswith("pr:")]
    bases = {number: _pull_request(number, repository)[1] for number in numbers}

    def too_new_for(ref: str) -> list[str]:
        commit = repository.resolve(ref)
        is_in = ("merge-base", "--is-ancestor")
        return [name for name, base in bases.items() if not repository.git(*is_in, base, commit).ok]

    usual = repository.named_by(LATEST) if bases else ""
    if not usual or not (later := too_new_for(usual)):
        return None
    nightly = repository.named_by("nightly")
    ref, name = ("HEAD", "the newest commit") if too_new_for(nightly) else (nightly, nightly)
    message = f"Pull request {later[0]} was written after {usual}, so it goes on {name}."
    return ref, note("newer-line", message)


def _pull_request(number: str, repository: Repository) -> tuple[Repository, str, str]:
    repository.refresh()
    ref = f"refs/pull/{number}/head"
    head = repository.fetch_ref(ref) if repository.url else repository.commit_of(ref)
    if head is None:
        message = f"{repository.label} has no pull request {number}."
        raise BadInput("ref-unknown", message, "Check its number, and that the source is its home.")
    trunk = repository.resolve("HEAD")
    base = repository.output("merge-base", trunk, head).strip()
    if base == head:
        base = _base_before_merging(repository, trunk, head)
    return repository, base, head


def _base_before_merging(repository: Repository, trunk: str, head: str) -> str:
    merges = repository.output(
        "rev-list", "--merges", "--ancestry-path", f"{head}..{trunk}"
    ).split()
    if not merges:
        return f"{head}^"
    return repository.output("merge-base", f"{merges[-1]}^", head).strip()
