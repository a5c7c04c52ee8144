"""The tensor overrides that a fit writes into a profile's arguments, told apart from the user's."""

from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument, arguments_in
from llamakiln.models.setup import Override
from llamakiln.models.spill import is_spill
from llamakiln.profiles.profile import Profile

_TO_THE_HOST = "=CPU"


def spill_argument(overrides: tuple[Override, ...]) -> Argument:
    patterns = ",".join(override.pattern + _TO_THE_HOST for override in overrides)
    return Argument.of(options.TENSOR_OVERRIDE, patterns)


def spills_in(profile: Profile) -> list[Argument]:
    return [
        argument
        for argument in arguments_in(profile.args)
        if argument.option is options.TENSOR_OVERRIDE
        and all(is_spill(pair.removesuffix(_TO_THE_HOST)) for pair in argument.value.split(","))
    ]
