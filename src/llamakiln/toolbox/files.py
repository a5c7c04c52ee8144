"""Reading files as people save them, and writing them so that a crash loses nothing."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import stat
import time
import unicodedata
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from llamakiln.findings import BadInput, Fix, Refused
from llamakiln.toolbox.text import MIB, size

LARGEST_TEXT = 4 * MIB

_NAME = re.compile(r"\w[\w.+@-]{0,79}")
_LONGEST_NAME_BYTES = 200
# Persian, Sinhala, Tibetan and Catalan spell single words with these.
_JOINERS = "\u200c\u200d\u0f0b\u00b7"
_OWN_FILES = Path("/proc/self/fd")

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


def encoding_of(data: bytes) -> str:
    # The library goes by how natural a text looks, and takes "# €" in UTF-8 for Windows-1252.
    if b"\0" not in data and (data.isascii() or not data.decode(errors="ignore").isascii()):
        return "utf_8"
    from charset_normalizer import from_bytes  # slow to load, and seldom needed

    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=0.9).best()
    return match.encoding if match else "utf_8"


def decode(data: bytes, errors: str = "replace") -> str:
    """Text with LF endings, from UTF-8, UTF-16 or Windows-1252, with or without a mark."""
    return re.sub(r"\r\n?", "\n", data.decode(encoding_of(data), errors).lstrip("\ufeff"))


def read_bytes(path: Path, kind: str, limit: int = LARGEST_TEXT) -> bytes:
    """A small file's content. `kind` names it in errors, as in "machine file"."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise BadInput(
            "file-missing", f"There is no {kind} at {path}.", "Check the path."
        ) from None
    except OSError as failure:
        message = f"Cannot read the {kind} {path}: {failure.strerror}."
        raise BadInput("file-unreadable", message, "Check the path and its permissions.") from None
    if len(data) > limit:
        message = f"{path} is over {size(limit)}, too large for a {kind}."
        raise BadInput("file-invalid", message, "Check that this is the file you meant.")
    return data


def read_text(path: Path, kind: str, limit: int = LARGEST_TEXT) -> str:
    return decode(read_bytes(path, kind, limit))


def read_text_to_rewrite(path: Path, kind: str, limit: int = LARGEST_TEXT) -> str:
    """Refuses a file in two encodings, which could not be written back whole."""
    data = read_bytes(path, kind, limit)
    try:
        return decode(data, errors="strict")
    except UnicodeDecodeError as failure:
        line = data.count(b"\n", 0, failure.start) + 1
        message = f"{path} mixes encodings: line {line} is not in the same one as the rest."
        fix = "Type that line again, and save the file as UTF-8. Nothing was changed."
        raise BadInput("file-invalid", message, fix) from None


def check_size(path: Path, text: str, limit: int = LARGEST_TEXT) -> None:
    """Before writing: refuse what its reader would."""
    if len(text.encode()) > limit:
        message = f"{path} would be over {size(limit)}, too large to read back."
        raise BadInput("file-invalid", message, "Shorten what goes into it. Nothing was changed.")


def _beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:12]}.tmp")


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Replace a file whole or not at all. A private file is for its owner's eyes only."""
    with contextlib.suppress(FileNotFoundError):
        path.stat()  # refuses a link that loops, which would otherwise be replaced
    path = path.resolve()  # a link into a dotfiles folder stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary, mode = _beside(path), 0o600 if private else 0o666
    try:
        nameless = _open_nameless(path.parent, mode)
        descriptor = nameless or os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with os.fdopen(descriptor, "wb") as file:
            if not private and path.exists():
                with contextlib.suppress(PermissionError):  # FAT has no modes
                    os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(descriptor)
            if nameless:
                # Python follows the link only when given a descriptor, which goes unused.
                os.link(f"{_OWN_FILES}/{nameless}", temporary, src_dir_fd=nameless)
        temporary.replace(path)
    except OSError as failure:
        failure.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _open_nameless(folder: Path, mode: int) -> int | None:
    """A file that vanishes if we are killed. None on a file system without such, like NFS."""
    with contextlib.suppress(OSError):
        if _OWN_FILES.is_dir():
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode)
    return None


def write_atomically(path: Path, content: str | bytes, *, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_new(path: Path, text: str, *, executable: bool, replace: bool = False) -> None:
    """A file that the user has asked for. One that is there already stays, unless told."""
    if path.exists() and not (replace and path.is_file()):
        fix = Fix.by("retry", "Or replace it.", force="").after("Choose another name.")
        raise Refused("name-taken", f"{path} already exists.", fix)
    write_atomically(path, text)
    if executable:
        path.chmod(path.stat().st_mode | stat.S_IXUSR)


def link_atomically(link: Path, target: Path) -> None:
    """Point a symbolic link somewhere else, with no moment at which it is missing."""
    link.parent.mkdir(parents=True, exist_ok=True)
    temporary = _beside(link)
    temporary.symlink_to(target)
    temporary.replace(link)


def remove_tree(folder: Path) -> None:
    """Delete one of our own folders, read-only parts included. Links are never followed."""
    if folder.is_symlink():
        folder.unlink()
        return
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        return
    folder.chmod(0o700)
    for parent, names, _ in os.walk(folder):
        for child in (Path(parent, name) for name in names):
            if not child.is_symlink():
                child.chmod(0o700)
    shutil.rmtree(folder)


def new_log(folder: Path, kept: int) -> Path:
    """A name that sorts by time. Of the earlier logs, only the `kept` newest stay."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("*.log"), reverse=True)[kept:]:
        old.unlink(missing_ok=True)
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.log"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(*parts: object) -> str:
    """A folder name that stands for these values."""
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:12]


def folder_size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def user_path(text: str | Path) -> Path:
    """A path as typed, made absolute. Links stay as they are."""
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def is_name(name: str) -> bool:
    letters = name[:1] + "".join(sign for sign in name[1:] if not _belongs_to_a_letter(sign))
    return bool(_NAME.fullmatch(letters)) and len(name.encode()) <= _LONGEST_NAME_BYTES


def _belongs_to_a_letter(sign: str) -> bool:
    """Accents, vowel signs and tone marks, none of which a pattern takes for part of a word."""
    return unicodedata.category(sign).startswith("M") or sign in _JOINERS


def as_stored(typed: str, names: Collection[str]) -> str:
    """The name among these that reads the same, since é can be one character or two."""
    composed = unicodedata.normalize("NFC", typed)
    same = (name for name in names if unicodedata.normalize("NFC", name) == composed)
    return typed if typed in names else next(same, typed)


def checked_name(name: str, kind: str) -> str:
    """A name that is safe as one component of a path, and can never be taken for an option."""
    if not is_name(name):
        raise BadInput(
            "name-invalid",
            f"{name!r} cannot be the name of a {kind}.",
            "Use up to 80 letters, digits and . _ + @ -, starting with a letter or a digit. "
            f"In UTF-8 they may take up to {_LONGEST_NAME_BYTES} bytes.",
        )
    return name


def unused_name(wanted: str, taken: Collection[str]) -> str:
    """`wanted`, or the first of wanted-2, wanted-3… that is not taken."""
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)
