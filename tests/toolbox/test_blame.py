import sys

from llamakiln.toolbox.crashes import as_kiln_error


def cause_of(action):
    try:
        action()
    except ValueError as failure:
        return as_kiln_error(failure).finding.cause


def test_only_the_text_that_was_refused_is_blamed_for_not_being_utf8(monkeypatch):
    name = "caf\udce9.gguf"
    monkeypatch.setattr(sys, "argv", ["llamakiln", name])
    assert cause_of(name.encode) == "name-invalid"
    assert cause_of(lambda: int("many")) == "internal-error"
