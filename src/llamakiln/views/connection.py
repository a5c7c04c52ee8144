"""How to use a server, in the words that the app and the commands share."""

from llamakiln.launch.connecting import Connection


def addresses(connection: Connection) -> list[tuple[str, str]]:
    rows = [
        ("Base URL", connection.base_url),
        ("From elsewhere", connection.network_url),
        *(("Model", model) for model in connection.models),
        ("Web UI", connection.web_ui),
        ("Key file", connection.api_key_file),
    ]
    return [(title, str(value)) for title, value in rows if value]


def snippets(connection: Connection) -> list[tuple[str, str]]:
    rows = [
        ("A request", connection.curl),
        ("OpenAI-style clients", connection.openai),
        ("Anthropic-style clients", connection.anthropic),
    ]
    return [(title, value) for title, value in rows if value]
