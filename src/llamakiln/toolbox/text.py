"""Text from programs and people, made safe to show, and numbers made easy to read."""

import difflib
import re
import signal
from collections.abc import Iterable

MIB = 1 << 20
GIB = 1 << 30
REMOVED = "[removed]"

_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_URL_CREDENTIALS = re.compile(
    r"(\bhttps?://)[^/\s]*@|(\b[a-z][a-z\d+.-]{1,20}://)[^/\s:@]*:[^/\s]*@", re.IGNORECASE
)
_QUERY_SECRET = re.compile(
    r"([?&](?:\w*token|\w*key|sig|[\w-]*signature)=)[^\s\"'&]+", re.IGNORECASE
)
_SECRET_NAME = re.compile(
    r"(?i:(^|_)(TOKEN|SECRET|PASS(WORD|WD|PHRASE)|CREDENTIALS?|API_?KEYS?)$|_KEY$)"
    r"|(^|_)(KEY|PASS|AUTH)$|_PWD$|PASSWORD$"
    r"|(^|_)(HF_TOKEN|SECRET|PASSWORD|API_?KEY)_(?!\w*(FILE|PATH|DIR)$)"
)
_SWITCH_VALUES = ("", "0", "1", "true", "false", "on", "off", "yes", "no")
_SECRET_VALUE = re.compile(
    r"(?:hf_|sk-|ghp_|github_pat_)[\w-]{16,}|[^\s/:@]+:[^\s/]+@[\w.-]+(:\d+)?/?"
)


def plain(text: str) -> str:
    """Text without colours or control characters. Tabs and newlines stay."""
    return _SURROGATE.sub("\ufffd", _CONTROL.sub("", _ESCAPE_SEQUENCE.sub("", text)))


def is_utf8(text: str) -> bool:
    """False for a name from the system that holds bytes in another encoding."""
    return not _SURROGATE.search(text)


def with_bytes_escaped(text: str) -> str:
    r"""Such a name, with each stray byte as in \xe9."""
    return _SURROGATE.sub(lambda stray: f"\\x{ord(stray[0]) & 0xFF:02x}", text)


def first_line(text: str) -> str:
    """Of a program's complaint, short enough to be a finding's evidence."""
    return text.strip().partition("\n")[0][:200]


def last_lines(text: str, count: int = 6) -> str:
    return "\n".join(plain(text).strip().splitlines()[-count:])


def without_credentials(text: str) -> str:
    """Text whose web addresses carry no user name, password or token."""
    return _QUERY_SECRET.sub(r"\1", _URL_CREDENTIALS.sub(r"\1\2", text))


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def is_secret(variable: str, value: str) -> bool:
    """By its name, or by a value such as a token or a proxy's address with a password."""
    by_value = _SECRET_VALUE.fullmatch(value) or without_credentials(value) != value
    return value.lower() not in _SWITCH_VALUES and (is_secret_name(variable) or bool(by_value))


def size(count: float) -> str:
    """Bytes as people say them: 11.8 GiB, 412 MiB."""
    if abs(count) >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / MIB:.0f} MiB" if abs(count) >= MIB else f"{count / 1024:.0f} KiB"


def duration(seconds: float) -> str:
    """A span as a clock shows it: 0:07, 12:30, 1:02:03."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def describe_exit(status: int) -> str:
    """How a program ended, as the end of a sentence: "was killed by SIGKILL"."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def listed(items: Iterable[object], joiner: str = "and") -> str:
    """A list in a sentence: a, b and c."""
    *most, last = [str(item) for item in items] or [""]
    return f"{', '.join(most)} {joiner} {last}" if most else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """'Did you mean …?' for the nearest choice, or nothing when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(typed.lower(), by_lower, n=1)
    return f"Did you mean {by_lower[nearest[0]]}?" if nearest else ""
