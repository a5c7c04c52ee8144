"""A script's statements, as tree-sitter sees them, and where each part of a word ends."""

import re
from dataclasses import dataclass
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_ESCAPES = dict(zip("abefnrtv\\'\"?", "\a\b\x1b\f\n\r\t\v\\'\"?", strict=True))
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|([0-7]{1,3})|(.))", re.DOTALL)
_ANSI_QUOTED = re.compile(r"\$'(?:[^'\\]|\\.)*'", re.DOTALL)
_BACKQUOTED = re.compile(r"`(?:[^`\\]|\\.)*`", re.DOTALL)
_SINGLE_QUOTED = re.compile(r"'[^']*'")
_BETWEEN_WORDS = re.compile(r"(?:[ \t\n]|\\\n|#[^\n]*)*")

_STRAY_FLAGS = re.compile(rb"(?:[\s\\]|#[^\n]*\n)*-")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")


class Unclosed(ValueError):
    """A quote or a bracket has no end."""


def end_of(text: str, start: int, *, quoted: bool = False) -> int:
    """The position after the character, quotation or expansion that begins at `start`."""
    two = text[start : start + 2]
    if two[0] == "\\":
        return start + len(two)
    if two in ("$(", "${"):
        return _closed(text, start + 2, ")" if two == "$(" else "}", quoted=quoted and two == "${")
    if two[0] == '"':
        return _closed(text, start + 1, '"', quoted=True)
    if two[0] == "`":
        return _matched(_BACKQUOTED, text, start)
    if not quoted and two == "$'":
        return _matched(_ANSI_QUOTED, text, start)
    if not quoted and two[0] == "'":
        return _matched(_SINGLE_QUOTED, text, start)
    if not quoted and two[0] == "(":
        return _closed(text, start + 1, ")", quoted=False)
    return start + 1


def _matched(pattern: re.Pattern[str], text: str, start: int) -> int:
    if not (found := pattern.match(text, start)):
        raise Unclosed
    return found.end()


def _closed(text: str, position: int, closer: str, *, quoted: bool) -> int:
    while position < len(text):
        if text[position] == closer:
            return position + 1
        if closer == ")" and text[position] == "#" and text[position - 1] in " \t\n(":
            position = _matched(_BETWEEN_WORDS, text, position)
        else:
            position = end_of(text, position, quoted=quoted)
    raise Unclosed


def raw_words(text: str) -> list[str]:
    """The words of a list, quotes and all, without its comments."""
    return [word for command in raw_commands(text) for word in command]


def raw_commands(text: str) -> list[list[str]]:
    """The words of each line. tree-sitter now and then runs two commands together."""
    commands: list[list[str]] = [[]]
    position = 0
    while (start := _matched(_BETWEEN_WORDS, text, position)) < len(text):
        if re.search(r"(?<!\\)\n|#", text[position:start]):
            commands.append([])
        position = start
        while position < len(text) and text[position] not in " \t\n":
            position = end_of(text, position)
        commands[-1].append(text[start:position])
    return commands


def unescaped(text: str) -> str:
    """C's escapes, as in $'…'."""

    def meaning(found: re.Match[str]) -> str:
        if found[4]:
            return _ESCAPES.get(found[4], found[0])
        code = int(found[3], 8) if found[3] else int(found[1] or found[2], 16)
        return chr(code) if code else ""

    return _ESCAPE.sub(meaning, text)


@cache
def _language() -> Language:
    return Language(tree_sitter_bash.language())


@dataclass(frozen=True)
class Statement:
    node: Node
    source: bytes
    first_line: int = 1

    @property
    def kind(self) -> str:
        return self.node.type

    @property
    def text(self) -> str:
        return self.source[self.node.start_byte : self.node.end_byte].decode(errors="replace")

    @property
    def line(self) -> int:
        return self.first_line + self.source.count(b"\n", 0, self.node.start_byte)

    def _of(self, nodes: list[Node]) -> list["Statement"]:
        kept = (node for node in nodes if node.type != "comment")
        return [Statement(node, self.source, self.first_line) for node in kept]

    @property
    def children(self) -> list["Statement"]:
        """With the keywords and signs between them."""
        return self._of(self.node.children)

    @property
    def parts(self) -> list["Statement"]:
        return self._of(self.node.named_children)

    def field(self, name: str) -> list["Statement"]:
        return self._of([node for node in self.node.children_by_field_name(name) if node.is_named])

    def without_redirects(self) -> str:
        """The words of a simple command, including any that follow a redirection."""
        text, position = b"", self.node.start_byte
        for child in self.children:
            if child.kind in _REDIRECTS:
                text += self.source[position : child.node.start_byte] + b" "
                text += child.words_after_redirect().encode()
                position = child.node.end_byte
        return (text + self.source[position : self.node.end_byte]).decode(errors="replace")

    def words_after_redirect(self) -> str:
        later = self.field("destination")[1:] + self.field("argument")
        return " ".join(word.text for word in later)

    @property
    def next_signs(self) -> bytes:
        return self.source[self.node.end_byte : self.node.end_byte + 2]

    def ends_cleanly(self) -> bool:
        """False where stray flags or an open quote follow it, which are worth reporting."""
        stray_flags = _STRAY_FLAGS.match(self.source, self.node.end_byte)
        return not stray_flags and not (self.node.parent and self.node.parent.has_error)

    def follows_comment(self) -> bool:
        earlier = self.source[: self.node.start_byte].rstrip().rpartition(b"\n")[2]
        return earlier.lstrip().startswith(b"#")


def parse(script: str, first_line: int = 1) -> Statement:
    source = script.encode(errors="replace")
    return Statement(Parser(_language()).parse(source).root_node, source, first_line)
