"""llama.cpp obeys the first matching override, so the order of a command is part of its meaning."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import (
    create_profile,
    delete_saved,
    edit_profile,
    load_profile,
    profile_path,
)
from support.cli import ask, call

DATA = Path(__file__).parents[1] / "data" / "order"
PINNED = ("-ot", r"blk\.([0-9]|1[0-3])\.ffn_.*=CUDA0", "-ot", r"blk\.(1[4-9]|2[0-7])\.ffn_.*=CUDA1")
EXPERTS = ("--n-cpu-moe", "94")


# The sizes are llama-fit-params' own, over two RPC workers.
@pytest.mark.parametrize(
    ("args", "weights_mib"),
    [((*PINNED, *EXPERTS), [16173, 16619, 65673]), ((*EXPERTS, *PINNED), [2313, 2759, 93393])],
)
def test_weights_follow_the_first_override_before_and_after_a_save(tmp_path, args, weights_mib):
    model = shutil.copyfile(DATA / "qwen3moe-235b.header", tmp_path / "big.gguf")
    os.truncate(model, 103249412320)
    settings = ("--context", "32768", "--tensor-split", "1,1")
    machine = ("--machine", DATA / "two-3090.json")

    def weights(*what):
        answer = ask("fit", *machine, *what, status=(0, 1))
        return [use["weights"] / 2**20 for use in (*answer["devices"], answer["host"])]

    assert weights(model, *settings, "--", *args) == pytest.approx(weights_mib, abs=1)
    call("profile", "new", "big", "--model", model, *settings, "--", *args)
    call("profile", "set", "big", "threads=4")
    assert weights("big") == pytest.approx(weights_mib, abs=1)


OVERRIDES = [("-ot", "a=CUDA0"), ("-ot", "b=CPU"), ("--cpu-moe",)]
OVERRIDES += [("--n-cpu-moe", "3"), ("--n-cpu-moe", "9")]
SINGLE = [(flag, value) for flag in ("-c", "-ub", "-b", "--port") for value in ("512", "8080")]
VARIABLES = {"LLAMA_ARG_CTX_SIZE": "-c", "LLAMA_ARG_PORT": "--port"}
LONG = {"--ctx-size": "-c", "--ubatch-size": "-ub", "--batch-size": "-b", "-ncmoe": "--n-cpu-moe"}


def as_llama_cpp_reads(argv, env):
    """The overrides in order, and the last value of the rest. Written apart from the product."""
    overrides, last = [], {flag: env[name] for name, flag in VARIABLES.items() if name in env}
    words = iter(argv)
    for word in words:
        flag = LONG.get(word, word)
        if flag == "--cpu-moe":
            overrides.append(flag)
        elif flag in ("-ot", "--n-cpu-moe"):
            overrides.append((flag, next(words)))
        else:
            last[flag] = next(words)
    return overrides, {"--host": "127.0.0.1", "--port": "8080"} | last


@given(
    st.lists(st.sampled_from(OVERRIDES + SINGLE), max_size=7),
    st.dictionaries(st.sampled_from(sorted(VARIABLES)), st.just("4096")),
)
def test_a_save_never_changes_what_a_command_means(arguments, env):
    args = [word for argument in arguments for word in argument]
    create_profile("any", Profile(model="/m.gguf", args=args, env=env))
    try:
        edit_profile("any", {"threads": 3})
        saved = load_profile("any").settings
    finally:
        delete_saved(profile_path("any"))
    meant = as_llama_cpp_reads(["-m", "/m.gguf", "-t", "3", *args], env)
    assert as_llama_cpp_reads(saved.argv, saved.env) == meant
