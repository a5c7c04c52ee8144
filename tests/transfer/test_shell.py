"""Scripts are imported, and also really run by bash: the two must agree."""

# ruff: noqa: E501  (each script is one line, so that the list reads as a table)

import contextlib
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.findings import BadInput
from llamakiln.transfer.importing import import_file, import_text
from llamakiln.transfer.shell.scope import why_unknown
from llamakiln.transfer.shell.script import commands_in_script
from support.lab import program
from support.launches import meaning, really_run, recorder

S = "llama-server -m m.gguf"

SCRIPTS = [
    rf"""{S} -a 'it'\''s' --x "a \"b\" \$c \d" --y a\ b "" $'tab\there' x"y"'z'#no # yes""",
    f'{S} \\\n  -c 1\\\n024 `# why not` \\\n  --x "two\nlines"\n\necho done',
    f'P=${{PORT_:-90}}; : "${{C:=4}}"; E=; {S} --port $P -c $C ${{E:+-v}} ${{C:+--x "$C $C"}} ${{E-no}}',
    f"F=/a/b/Qwen-7B.Q4.gguf; {S} ${{F##*/}} ${{F%.*}} ${{F%%.*}} ${{F#/a}} ${{F/b/c}} ${{F//./_}}",
    f"F=Model-x; {S} ${{F,,}} ${{F^^}} ${{#F}} ${{F:1:3}} ${{F: -2}} ${{F/#M/N}} ${{F/%x/y}}; N=F; : ${{!N}}",
    f"K=32; N=2; {S} -c $((K * 1024 * $N)) $(( (7+1)/3 )) $((-7/2)) $((2**3**2)) $((1<<4|1)) $((K>3?010:0x1f))",
    f'A=(-c 1 # size\n "--x" "a b"); A+=(-t 2); A[1]=5; B=(); {S} "${{A[@]}}" "${{B[@]}}" ${{A[*]}} "${{A[*]}}" ${{#A[@]}} "${{A[@]:2:2}}" ${{A[-1]}}',
    f'O="-c 8"; O+=" -t 3"; O="$O --x"; CMD="{S} $O"; $CMD',
    f"""CMD="{S} --x '{{\\"a\\": 1}}'"; eval "$CMD" """,
    f'declare -A M=([big]=b.gguf [small]="s s.gguf"); K=small; declare -i N=2*3; {S} "${{M[$K]}}" $N',
    f'export A=1 B="x y"; C=2; D=3; export D; export E=4; unset E; F=5 G=$F {S}',
    f"set -a; A=1; set +a; B=2; set -euo pipefail; IFS=$'\\n\\t'; C='a b'; {S} $C",
    f"cd /tmp && cd ../usr; env A=1 nohup nice -n 5 stdbuf -oL {S} >/dev/null 2>&1 -c 5",
    f"(cd /usr; A=1); exec env -u HOME -C /tmp B=2 {S} 2>&1 | tee /dev/null",
    f'start() {{ local c=${{1:-1}}; shift; {S} -c "$c" "$@"; }}\nc=9\nstart 64 --x "a b"',
    f'function main {{\n  [[ -n "${{NOPE:-}}" ]] && return 1\n  {S} $# "$@"\n}}\nmain "$@"',
    f'M=fast; if [ "$M" = slow ]; then C=1; elif [[ $M == f* && 2 -gt 1 ]]; then C=2; else C=3; fi; {S} $C',
    f'case "${{1:-b}}" in a) C=1;; b|c) C=2;; *) exit 1;; esac; (( C > 1 )) && C=$((C+1)); {S} $C',
    f'for i in 0 {{1..2}}; do O+=(-ot "blk\\.$i\\.=CPU"); done; for ((j=0;j<2;j++)); do O+=($j); done; {S} "${{O[@]}}"',
    f"set -- --port 7 -v; while [ $# -gt 0 ]; do case $1 in --port) P=$2; shift 2;; *) shift;; esac; done; {S} $P",
    f'while getopts "p:" o; do P=$OPTARG; done; {S} ${{P:-1}}',
    f'command -v llama-server >/dev/null || {{ echo missing; exit 1; }}; LOG=$(date +%s); {S} > "/dev/null"',
    f"if ! grep -q nothing /dev/null; then {S} -c 3 & wait; fi",
    f'if [ -z "${{BIG:-}}" ]; then exec {S} -c 1; fi\nexec {S} -c 2',
    f"while true; do {S} -c 4; break; done",
    f'[ -f /nowhere/p.gguf ] && X="--mmproj p"; [ -d /usr ] && Y=1 || Y=2; {S} $X $Y',
    f'D="$(cd "$(dirname "${{BASH_SOURCE[0]}}")" && pwd)"; cd "$(dirname "$0")"; {S} "$D/x" $(basename /a/b.gguf .gguf) $PWD',
    f"L=~/a:~/b; {S} ~/m '~/n' --x=~/o $L $HOME/p -ot blk.*.ffn=CPU *.gguf",
    f"bash -c 'X=1 {S} \"$1\"' name 'a b'",
    f'cat <<EOF\n{S} -c 1\nEOF\nllama-server --version\necho "{S}"\n"$(command -v llama-server)" -m m.gguf -c 2',
    f"source ./settings.env; . ./settings.env; {S} -c $FROM_FILE",
    f"""{S} -ot ".ffn_(up|down)_exps.=CPU" -ot \\.ffn_.*_exps\\.=CPU --samplers "top_k;temp" --x '{{"a":1,"b":[2]}}' -l 1-inf""",
    f"A=1 B=2\nreadonly C=3; let D=A+B; ((D++)); time {S} $A $B $C $D </dev/null",
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    recorder(tmp_path / "bin")
    (tmp_path / "settings.env").write_text("# settings\nFROM_FILE=77\n")
    (tmp_path / "only.gguf").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_agrees_with_bash(script, folder):
    path = folder / "start.sh"
    path.write_text(f"#!/bin/bash\n{script}\n")
    argv, env, cwd = really_run([program("bash"), path], folder)
    (command,) = commands_in_script(path.read_text(), path, (), os.environ)
    assert command.refusal is None
    assert list(command.argv) == argv
    assert command.env == {
        name: value for name, value in env.items() if len(name) == 1 and name != "_"
    }
    assert folder / (command.cwd or "") == cwd


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_an_import_gives_what_bash_gives(script, folder):
    assert_agrees_with_bash(script, folder)


_PARTS = """a - = , . 1 '' "" 'x␣y' "x␣y" \\␣ \\" \\$ $V "$V" ${V} $E "$E" ${E:-d␣e} "${E:-'d'}" ${V:+"$V"}
"${A[@]}" ${A[@]} "${N[@]}" "p${A[@]}q" $((1+2)) $'\\n' "'" '"' "\\a" é ${V%␣*} "${#A[@]}" % @ +""".split()  # noqa: SIM905


def test_any_word_expands_as_in_bash(folder):
    @settings(max_examples=60)
    @given(
        st.lists(st.lists(st.sampled_from(_PARTS), min_size=1, max_size=4), min_size=4, max_size=8)
    )
    def check(words):
        line = " ".join("".join(word) for word in words).replace("␣", " ")
        assert_agrees_with_bash(f"V=' u  v'; E=; A=('1 2' '' 3); N=()\n{S} {line} end", folder)

    check()


@pytest.mark.parametrize(
    ("script", "told"),
    [
        (f"{S} -t $(touch ran)", "command substitution $(touch …) on line 1"),
        (f"T=`touch ran`\nN=$((T / 2))\nA=(-t $N)\n{S} ${{A[@]}}", "command substitution"),
        (f"export CUDA_VISIBLE_DEVICES=$(touch ran)\n{S}", "value of CUDA_VISIBLE_DEVICES"),
        (f"export $(touch ran)\n{S}", "command substitution"),
        (f'C="{S} -t $(touch ran)"; eval "$C"', "command substitution"),
        (f'{S} --x "${{A:-$(touch ran)}}"', "command substitution"),
        (f"{S} --chat-template-file <(touch ran)", "substitution"),
        (f"C=1\nif touch ran; then C=2; fi\n{S} -c $C", "condition on line 2"),
        (f"f() {{ C=1; touch ran && return; C=2; }}; f; {S} -c $C", "condition on line 1"),
        (f'read -p "Size? " C\n{S} -c "$C"', "read on line 1"),
        (f"{S} -s $RANDOM", "$RANDOM"),
        (
            f"if touch ran; then\n{S} -c 1\nelse\n{S} -c 2\nfi",
            "2 different servers: on lines 2 and 4",
        ),
        ('llama-server -m "$1"', "$1 is not set, which leaves -m without a value"),
        ('llama-server -m "${M:?}"', "needs $M"),
        (f'[ $# -eq 0 ] && exit 1\n{S} "$@"', "ends on line 1"),
        (f"{S} -a 'open", "not shell syntax"),
        (f"exec {S} -a 'open", "not shell syntax"),
        (f"{S} -ot blk.(1|2).ffn=CPU -c 8", "not shell syntax"),
        ("llama-server -m <path/to/model.gguf> -c 8", "placeholder <path/to/model.gguf>"),
        ("llama-cli -m m.gguf -p hello", "runs llama-cli, not llama-server"),
        (f"ssh box {S}", "runs ssh"),
        ("sudo pkill llama-server", "no llama-server command"),
        ("llama-server --port 1", "names no model"),
        ("f() { f; }; f", "nested too deeply"),
        ("A=xx\n" + "A=$A$A\n" * 40, "expand to over"),
        ("for a in {0..200}; do for b in {0..200}; do :; done; done", "steps"),
        ("x" * 300_000, "over 256 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_what_needs_running_is_refused_by_name_and_never_run(script, told, folder):
    with pytest.raises(BadInput) as raised:
        import_text(script)
    assert told in raised.value.finding.message
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    "pasted",
    [
        "$ llama-server -m m.gguf -c 8 -a 'my model'\nmain: loading (it's slow\nsrv: listening",
        "(llm) me@box:~$ llama-server -m m.gguf \\\n> -c 8 -a 'my model'\nme@box:~$ ",
        "[root@box llm]# sudo -u llm numactl --interleave=all taskset -c 0-7 llama-server -m m.gguf -c 8 -a my\\ model",
        "❯ llama serve -m m.gguf –c 8 —alias “my model”",
        "\ufeffllama-server -m m.gguf \\  \r\n  -c\u00a08 \\ # size\r\n  -a ‘my model’ \\\r\n",
        "llama-server\n  -m m.gguf\n  -c 8\n  -a 'my model'",
        "Here's mine:\n```bash\nllama-server -m m.gguf -c 8 -a 'my model'\n```\nIt's slow.",
        "llama-server -m m.gguf \\ -c 8 \\   -a 'my model'",
        "# llama-server -m m.gguf -c 8 -a 'my model'",
        "llama-server -m m.gguf -c 8 -a 'my model'\n  Device 0: RTX (24 GB)\nmain: couldn't bind",
        "`llama-server -m m.gguf -c 8 -a 'my model'`",
        "tmux new -d -s llm \"llama-server -m m.gguf -c 8 -a 'my model'\"",
        "screen -dmS llama-server ./llama-server-b7000 -m m.gguf -c 8 -a 'my model'",
        "./server -m m.gguf -c 8 -a 'my model' &> log & disown",
    ],
)
def test_a_pasted_command_reads_like_a_typed_one(pasted):
    expected = ["-m", "m.gguf", "-c", "8", "-a", "my model"]
    assert meaning(import_text(pasted).profile.settings.argv) == meaning(expected)


def test_flags_that_a_comment_cuts_off_stay_off_with_a_warning():
    imported = import_text(f"exec {S} \\\n  # -v \\\n  -c 8 \\\n  -t 2")
    assert imported.profile.context is None
    assert "ends before line 3" in imported.findings[0].message


def test_a_scripts_own_arguments_and_one_of_its_servers_can_be_chosen():
    script = 'llama-server -m "$1" "${@:2}"\nllama-server -m other.gguf -t $(nproc)'
    profile = import_text(script, entry="1", arguments=["a b.gguf", "--jinja"]).profile
    assert (profile.model, profile.args) == ("a b.gguf", ("--jinja",))


def test_the_folder_and_the_binary_are_found_beside_the_script(folder, monkeypatch):
    monkeypatch.chdir("/")
    (folder / "go.sh").write_text(
        "CUDA_VISIBLE_DEVICES=1,0 bin/llama-server -m only.gguf -dev CUDA1"
    )
    imported = import_file(folder / "go.sh")
    assert (imported.profile.cwd, imported.program) == (str(folder), folder / "bin/llama-server")
    assert imported.profile.settings.env == {"CUDA_VISIBLE_DEVICES": "1,0"}
    assert imported.profile.args == ("-dev", "CUDA1")


@settings(max_examples=300)
@given(st.sampled_from(SCRIPTS), st.data())
def test_a_damaged_script_is_imported_or_refused(script, data):
    start, length = data.draw(st.integers(0, len(script))), data.draw(st.integers(0, 9))
    noise = data.draw(st.text("$(){}[]'\"`\\#;&|<>=*~%\n aé0", max_size=3))
    with contextlib.suppress(BadInput):
        imported = import_text(script[:start] + noise + script[start + length :])
        assert why_unknown(imported.model_dump_json()) is None
