"""Making, typing and copying the API key of a profile or a group."""

from collections.abc import Callable

from llamakiln.profiles.profile import Profile
from llamakiln.profiles.secrets import api_keys_of, new_key
from llamakiln.tui.dialogs import Asking


def choose_key(
    asker: Asking,
    holder: Profile,
    given: Callable[[str, bool], object],
    use_a_file: Callable[[], object],
) -> None:
    """`given` is told the key, and whether it was made here."""

    def typed(key: str) -> None:
        if key:
            given(key, False)

    def copy() -> None:
        asker.work(lambda: "".join(api_keys_of(holder)[:1]), asker.copy)

    choices: list[tuple[str, Callable[[], object]]] = [
        ("Make a new key, and copy it", lambda: given(new_key(), True)),
        ("Type a key", lambda: asker.ask("API key", typed, password=True)),
        ("Use a file of keys", use_a_file),
    ]
    if holder.value("api_key_file"):
        choices.insert(0, ("Copy the key", copy))
    asker.choose("API key", choices, lambda action: action())
