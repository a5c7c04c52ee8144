"""Builds and profiles that are set up to fail."""

import contextlib

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.cuda.compatibility import images_of
from llamakiln.diagnose import explain_file
from llamakiln.findings import KilnError, Refused
from llamakiln.launch.run import launch
from llamakiln.profiles.profile import Profile
from llamakiln.server import servers
from llamakiln.server.launch import spare_port
from llamakiln.store.adopt import adopt
from llamakiln.store.builds import MANIFEST, get_build
from llamakiln.store.manifest import Architectures, ContainerGroup
from llamakiln.toolbox.documents import write_document
from support import miniature
from support.launches import save_profile
from support.models import write_model


def miniature_build(folder, name, fault="none"):
    return adopt(miniature.ready_server(folder / name, fault), name)


def build_for(folder, name, machine, architectures):
    """A build whose manifest says that this machine's tools made it for these architectures."""
    build = miniature_build(folder, name)
    recipe = plan(machine, Choices(architectures=architectures, force=True)).recipe
    images = images_of(recipe.architectures, recipe.toolkit.version)
    code = Architectures(
        asked=recipe.architectures,
        sass=[image.name for image in images if image.kind == "sass"],
        containers=[ContainerGroup(images=images, count=1)],
    )
    manifest = build.manifest.replace(
        origin="built", recipe=recipe, architectures=code, runtime_switches=["GGML_CUDA_PDL"]
    )
    write_document(build.path / MANIFEST, manifest)
    return get_build(name)


def saved_profile(folder, name="chat", **settings):
    model = settings.pop("model", None) or write_model(folder / "model.gguf")
    return save_profile(name, Profile(model=str(model), **{"port": spare_port(), **settings}))


def logged_failure(folder, text):
    (folder / "failed.log").write_text(text + "\n")
    return Refused.of(explain_file(folder / "failed.log"), folder / "failed.log")


def serve_requests(name, count):
    """Launch it, ask it, and return the server once it has crashed or been stopped."""
    server = launch(name).server
    with contextlib.suppress(KilnError), servers.client_for(server) as client:
        for _ in range(count):
            client.chat("A private question", max_tokens=4)
        return servers.stop(server)
    return servers.wait_ended(server, 120)
