"""Undoing what terminals, web pages and word processors do to a command."""

import re

from llamakiln.transfer.shell.scope import unknown

_FENCE = re.compile(r"^ *(?:```|~~~)[^\n`]*$\n?", re.MULTILINE)
_PROMPT = re.compile(
    r"""[ ]*(?:\([\w.-]+\)[ ]?)*
    (?: [\w.-]+@[\w.-]+:[ ]?(?P<folder>[~/][^$#\n]*?)?[ ]?[$#]
      | \[[\w.-]+@[^\]\n]*\][ ]?[$#]
      | [\w.-]+@[\w.-]+[ ][^\s$#%>]+[ ]?[$#%>]
      | (?:ba|z)?sh-[\d.]+[$#]
      | (?P<bare>~[\w./-]*|/[\w./-]+)[ ]?[$#❯]
      | ➜[ ]+\S+(?:[ ]+git:\(\S+\))?(?:[ ]✗)?
      | (?:└─|╰─)?[$%❯λ] )
    (?:[ ]+|$)""",
    re.VERBOSE,
)
_TYPOGRAPHY = re.compile(
    r"""(?P<keep>(?<!\S)\#[^\n]*|\\.|'[^']*'|"(?:[^"\\]|\\.)*")
    | (?P<dash>(?<!\S)(?:[–—−‑]-?|-[–—−])(?=(?P<word>[A-Za-z][\w-]*|\d)))
    | (?P<sign>[“”„‘’\u00a0\u2002-\u200b\u202f\u2060\ufeff])""",
    re.VERBOSE | re.DOTALL,
)
_PLAIN = {
    "“": '"',
    "”": '"',
    "„": '"',
    "‘": "'",
    "’": "'",
    "\u200b": "",
    "\u2060": "",
    "\ufeff": "",
}
_SLIPS = re.compile(
    r"""(?P<keep>(?<!\S)\#[^\n]*|'[^']*'|"(?:[^"\\]|\\.)*"|\\\S)
    | (?P<aside>`[ ]*\#[^`\n]*`|(?<=[ ])\\(?=[ ]+--?[A-Za-z]))
    | (?P<placeholder>(?<=[\s=/])<[A-Za-z][\w./ -]{0,60}\w>)
    | \\[^\S\n]+(?:(?=\n|\Z)|\#[^\n]*(?=\n\s*-))""",
    re.VERBOSE | re.DOTALL,
)
# One long dash may have been one hyphen or two. These flags take one.
_SHORT_FLAGS = frozenset(
    """m c t b a n s v ngl ngld np ub tb fa ts sm mg md hf hff ot ctk ctv cb nkvo kvu dev devd
    cmoe ncmoe cram lv mm lm fitt fitc""".split()  # noqa: SIM905
)


def unfenced(text: str) -> str:
    """The code of a Markdown message, or the text itself."""
    if text.startswith("#!"):
        return text
    blocks = _FENCE.split(text)[1::2]
    if blocks:
        return "\n".join(block for block in blocks if "llama" in block.lower()) or blocks[0]
    inline = re.fullmatch(r"\s*(`+)([^`]+)\1\s*", text)
    return inline[2] if inline else text


def tidied(text: str) -> str:
    """A shell script, line for line, from what was pasted."""
    text = _TYPOGRAPHY.sub(_straightened, text if text.startswith("#!") else _typed_lines(text))
    text = _SLIPS.sub(_mended, text)
    return text.rstrip().removesuffix("\\") + "\n"


def _mended(found: re.Match[str]) -> str:
    """Blanks after a backslash, lines that were run together, `# asides` and <placeholders>."""
    if found["placeholder"]:
        return unknown(f"the placeholder {found[0]}")
    return found["keep"] or ("" if found["aside"] else "\\")


def _straightened(found: re.Match[str]) -> str:
    if found["dash"]:
        short = found["word"] in _SHORT_FLAGS or found["word"].isdigit()
        return "-" if short and len(found["dash"]) == 1 else "--"
    return found["keep"] or _PLAIN.get(found["sign"], " ")


def _typed_lines(text: str) -> str:
    """Where there are prompts, only what follows one was typed. The rest is output."""
    if not re.search(r"(?m)^[^#\n]*llama", text):  # then # is root's prompt, and no comment
        text = re.sub(r"\A\s*# (?=\S*llama-server -)", "$ ", text)
    lines = text.split("\n")
    prompts = [_PROMPT.match(line.replace("\u00a0", " ")) for line in lines]
    if not any(
        prompt and line[prompt.end() :] for prompt, line in zip(prompts, lines, strict=True)
    ):
        return re.sub(r"(\\ *\n)> ", r"\1", re.sub(r"\A\s*> (?=\S*llama)", "", text))
    typed, going_on = [], False
    for prompt, line in zip(prompts, lines, strict=True):
        if prompt and not going_on:
            folder = prompt["folder"] or prompt["bare"] or ""
            known = re.fullmatch(r"[\w~./+-]+", folder)
            line = (f"cd {folder}; " if known else "") + line[prompt.end() :]
        elif going_on or re.match(r"> |\s*--?[A-Za-z]", line):
            line = re.sub(r"^>(?: |$)", "", line)
        else:
            line = ""
        going_on = bool(re.search(r"(\\|&&|\|)\s*$", line))
        typed.append(line)
    return "\n".join(typed)
