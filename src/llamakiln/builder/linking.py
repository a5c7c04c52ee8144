"""The optional libraries that a build links, and what it will lack without them."""

import re
from collections.abc import Iterator
from pathlib import Path

from llamakiln import paths
from llamakiln.builder import web_ui
from llamakiln.builder.installing import from_nvidia, install, with_command
from llamakiln.builder.tree import Tree
from llamakiln.findings import Finding, Fix, Refused, error, note, warning
from llamakiln.llamacpp.options import VERSION
from llamakiln.machine.fetched import OPENSSL_ALONE
from llamakiln.machine.libraries import CONTENTS
from llamakiln.machine.model import Library, LibraryName, Machine
from llamakiln.store.cmake_cache import is_on
from llamakiln.store.features import WITHOUT
from llamakiln.store.manifest import Build, Recipe
from llamakiln.toolbox.files import link_atomically, short_hash
from llamakiln.toolbox.processes import run

_FORKS_TLS = "LLAMA_SERVER_SSL"
_SWITCHES = {
    "openssl": ("LLAMA_OPENSSL", _FORKS_TLS),
    "curl": ("LLAMA_CURL",),
    "nccl": ("GGML_CUDA_NCCL", "GGML_NCCL"),
}
_ROOTS = {"openssl": "OPENSSL_ROOT_DIR", "curl": "CURL_ROOT", "nccl": "NCCL_ROOT"}
_OWN_TLS = ("LLAMA_BUILD_BORINGSSL", "LLAMA_BUILD_LIBRESSL")


def wanted_libraries(recipe: Recipe, tree: Tree) -> list[LibraryName]:
    """Those that the source can use, and that the user has not seen to."""
    options = recipe.options
    can_use: dict[LibraryName, bool] = {
        "curl": tree.requires_curl,
        "openssl": not any(is_on(options.get(name, "")) for name in _OWN_TLS),
        "nccl": recipe.backend == "cuda",
    }
    return [
        name
        for name, can in can_use.items()
        if can and any(map(tree.mentions, _SWITCHES[name])) and _ROOTS[name] not in options
        if all(is_on(options.get(switch, "ON")) for switch in _SWITCHES[name])
    ]


def libraries_for(recipe: Recipe, machine: Machine, tree: Tree) -> list[Library]:
    runtime = recipe.host_compiler.runtime_dir if recipe.host_compiler else None
    # The compiler's own come first, since the build would load those whichever it had linked.
    prefixes = [*([runtime.parent] if runtime else []), None, Path("/usr/local")]

    def usable(name: LibraryName) -> Iterator[Library]:
        found = [one for one in machine.libraries or () if one.name == name]
        yield from (one for prefix in prefixes for one in found if one.prefix == prefix)
        for one in found:
            in_toolkit = name == "nccl" and recipe.toolkit and one.prefix == recipe.toolkit.root
            if in_toolkit or (one.prefix and one.prefix.name == OPENSSL_ALONE):
                yield one

    best = (next(usable(name), None) for name in wanted_libraries(recipe, tree))
    return [one for one in best if one]


def lacks_https(recipe: Recipe, machine: Machine, tree: Tree) -> list[LibraryName]:
    """The libraries of which one would give it HTTPS, where it has none of them."""
    wanted: list[LibraryName] = [name for name in wanted_libraries(recipe, tree) if name != "nccl"]
    has_one = any(one.name in wanted for one in recipe.libraries)
    return [] if has_one or machine.libraries is None else wanted


def about_libraries(recipe: Recipe, machine: Machine, tree: Tree, cards: int) -> Iterator[Finding]:
    system = machine.system
    if lacking := lacks_https(recipe, machine, tree):
        name = "OpenSSL 3" if lacking[-1] == "openssl" else "libcurl"
        message = f"There are no {name} headers, so this build will have {WITHOUT['https']}."
        fix = with_command("Install them", install(system, lacking[-1]))
        yield warning("https-missing", message, fix)
    if not web_ui.is_wanted(recipe):
        yield note("web-ui-missing", f"With these options it will have {WITHOUT['web_ui']}.")
    has_nccl = any(one.name == "nccl" for one in recipe.libraries)
    could_use = cards > 1 and "nccl" in wanted_libraries(recipe, tree)
    if could_use and not has_nccl and machine.libraries is not None:
        fix = from_nvidia(system, "Install it", install(system, "nccl"))
        yield note("nccl-missing", f"This build will have {WITHOUT['nccl']}.", fix)


def again_with_https(build: Build) -> Fix:
    like = {"like": build.name} if build.manifest.recipe else {}
    return Fix.by("build", "Build again, fetching OpenSSL if need be.", **like, fetch="")


def shortcomings(build: Build, cards: int) -> Iterator[Finding]:
    """What a finished build turns out to lack, unless the user left it out."""
    manifest, name = build.manifest, build.name
    recipe = manifest.recipe or Recipe(backend="cpu")
    wanted = wanted_libraries(recipe, Tree(requires_curl=True))
    if manifest.https is False and {"openssl", "curl"} <= set(wanted):
        fix = again_with_https(build)
        yield warning("https-missing", f"{name} has {WITHOUT['https']}.", fix)
    if manifest.web_ui is False and web_ui.is_wanted(recipe):
        advice = "llama.cpp downloads it from Hugging Face. Build again once that can be reached."
        fix = Fix.by("build", advice, like=name)
        yield warning("web-ui-missing", f"{name} has {WITHOUT['web_ui']}.", fix)
    if manifest.nccl is False and cards > 1 and "nccl" in wanted:
        yield note("nccl-missing", f"{name} has {WITHOUT['nccl']}.")


def library_values(recipe: Recipe, tree: Tree) -> dict[str, str]:
    """CMake's options for them."""
    values = {}
    for library in recipe.libraries:
        if root := _view(library) if _is_hidden(library, recipe) else library.prefix:
            values[_ROOTS[library.name]] = str(root)
    names = [library.name for library in recipe.libraries]
    if "curl" in wanted_libraries(recipe, tree) and "curl" not in names:
        values["LLAMA_CURL"] = "OFF"  # or it would not configure
    if tree.requires_curl and "openssl" in names:
        values["LLAMA_OPENSSL"] = "ON"  # off by default while libcurl was the rule
    if tree.words and tree.mentions(_FORKS_TLS) and "openssl" in names:
        values[_FORKS_TLS] = "ON"
    return values


def links_across(recipe: Recipe) -> bool:
    """Whether it links a system library that was made for a newer glibc than its compiler's."""
    return any(_is_hidden(library, recipe) for library in recipe.libraries)


def check_symbols(server: Path, log: Path) -> None:
    """For a build that links across, whose linker had to let undefined symbols pass."""
    only_load = dict.fromkeys(("LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"), "1")
    said = run([server, VERSION.flag], timeout=60, env=only_load).output
    undefined = re.findall(r"^undefined symbol: (\S+)", said, re.MULTILINE)
    if undefined and "not found" not in said:  # without a driver, its symbols are missing too
        message = f"The server would not run: no library of this build defines {undefined[0]}."
        fix = "Check the recipe's options and patches, or choose another compiler."
        raise Refused.of([error("library-missing", message, fix)], log)


def runtime_dirs(recipe: Recipe) -> list[Path]:
    """Where its compiler's and these libraries are, unless the loader looks there anyway."""
    own = recipe.host_compiler.runtime_dir if recipe.host_compiler else None
    return [*filter(None, [own]), *(one.library_dir for one in recipe.libraries if one.prefix)]


def make_views(recipe: Recipe) -> None:
    """Only that library: with all of /usr/include, the system's glibc would come along."""
    for library in recipe.libraries:
        if _is_hidden(library, recipe):
            header, linked = CONTENTS[library.name]
            view = _view(library)
            for name in linked:
                link_atomically(view / "lib" / name, library.library_dir / name)
            pattern = f"{Path(header).parent}/*" if "/" in header else f"{Path(header).stem}*"
            for folder in library.include_dirs:
                for file in folder.glob(pattern):
                    link_atomically(view / "include" / file.relative_to(folder), file)


def _is_hidden(library: Library, recipe: Recipe) -> bool:
    """A compiler that brings its own system headers, as conda's do, does not see the system's."""
    compiler = recipe.host_compiler
    return library.prefix is None and bool(
        compiler and (compiler.has_sysroot or compiler.runtime_dir)
    )


def _view(library: Library) -> Path:
    name = f"{library.name}-{short_hash(library.library_dir)}"
    return paths.cache_dir().resolve() / "libraries" / name
