"""The app's own two themes, and the user's choice among all of them."""

import contextlib
import tomllib

from textual.app import App
from textual.theme import Theme

from llamakiln import paths

_DARK = Theme(
    "kiln",
    primary="#6ea8d8",
    secondary="#8a7fc7",
    accent="#f29e4c",
    success="#6fbf73",
    warning="#e6c35c",
    error="#ef6461",
    foreground="#dcdcd6",
    background="#16181c",
    surface="#1e2127",
    panel="#2a2e36",
)
_LIGHT = Theme(
    "kiln-light",
    primary="#2b6ca3",
    secondary="#6555b0",
    accent="#c2570c",
    success="#2c7a36",
    warning="#9a6c00",
    error="#c0322f",
    foreground="#22252a",
    background="#faf9f6",
    surface="#efede8",
    panel="#dedbd3",
    dark=False,
)


def restore(app: App[None]) -> None:
    """Reads the settings file directly, since the first frame cannot wait for pydantic."""
    app.register_theme(_DARK)
    app.register_theme(_LIGHT)
    saved = None
    with contextlib.suppress(OSError, ValueError):
        settings = (paths.config_dir() / "settings.toml").read_text(encoding="utf-8-sig")
        saved = tomllib.loads(settings).get("theme")
    # Assigning a theme has the stylesheets parsed again, which the usual one is spared.
    app.set_reactive(App.theme, _DARK.name)
    app.stylesheet.set_variables(app.get_css_variables())
    if str(saved) in app.available_themes:
        app.theme = str(saved)


def remember_changes(app: App[None]) -> None:
    def save(name: str) -> None:
        from llamakiln.findings import KilnError
        from llamakiln.toolbox.preferences import save_preferences

        try:
            save_preferences(theme=name)
        except (KilnError, OSError) as failure:
            app.notify(f"The theme was not saved: {failure}", severity="warning", markup=False)

    app.watch(app, "theme", save, init=False)
