"""Whether a launch needs HTTPS, the web UI or NCCL of a build that lacks it."""

from collections.abc import Iterator

from llamakiln.builder.linking import again_with_https
from llamakiln.findings import Finding, Fix, error, warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Settings
from llamakiln.store.features import WITHOUT, has_feature
from llamakiln.store.manifest import Build


def check_features(settings: Settings, build: Build, *, will_download: bool) -> Iterator[Finding]:
    if (why := _why_https(settings, will_download)) and has_feature(build, "https") is False:
        message = f"Build {build.name} has no HTTPS, so it cannot {why}."
        yield error("https-missing", message, again_with_https(build))
    configured = options.WEB_UI_CONFIG in settings or options.WEB_UI_CONFIG_FILE in settings
    asked = settings[options.WEB_UI]
    if (asked or (configured and asked is None)) and has_feature(build, "web_ui") is False:
        fix = Fix.by("build", "Make a build while Hugging Face can be reached.")
        yield warning("web-ui-missing", f"Build {build.name} has {WITHOUT['web_ui']}.", fix)
    if settings.split_mode == "tensor" and has_feature(build, "nccl") is False:
        fix = Fix.by("build", "Install NCCL, and build again.")
        yield warning("nccl-missing", f"Build {build.name} has {WITHOUT['nccl']}.", fix)


def _why_https(settings: Settings, will_download: bool) -> str:
    if options.SSL_KEY_FILE in settings:
        return "serve with a certificate"
    if will_download or options.DOCKER_REPOSITORY in settings:
        return f"download {settings[options.REPOSITORY] or settings[options.DOCKER_REPOSITORY]}"
    addresses = (settings[one] or "" for one in (options.MODEL_URL, options.PROJECTOR_URL))
    return "download a model" if any(one.startswith("https:") for one in addresses) else ""
