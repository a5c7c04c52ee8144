"""Fetching what a plan offers, for a build that may go on without it."""

import threading
from dataclasses import dataclass

from llamakiln.builder.choices import Choices, with_named_tools
from llamakiln.builder.fetching import Consent, channel_for, fetch_if_agreed
from llamakiln.builder.planner import Plan
from llamakiln.builder.progress import Listener, Refitted
from llamakiln.findings import Refused
from llamakiln.machine.detect import detect
from llamakiln.machine.model import Machine

_MOST_DOWNLOADS = 2  # the second is for a first that fails its test compile


@dataclass
class Outfitter:
    choices: Choices
    consent: Consent | None
    listener: Listener
    cancel: threading.Event | None
    downloads_left: int = _MOST_DOWNLOADS

    def equipped(self, machine: Machine, proposed: Plan) -> Machine | None:
        """The machine with what the plan offered. None where nothing was fetched."""
        consent = self.consent
        if not consent or not proposed.downloads or not self.downloads_left:
            return None
        if not proposed.needs_download and not consent.for_helpers_alone:
            return None
        left, self.downloads_left = self.downloads_left, 0
        try:
            channel = channel_for((machine, *self.choices.machines), self.cancel)
            if not fetch_if_agreed(proposed.downloads, channel, consent, self.listener):
                return None
        except Refused as failure:
            if not proposed.ok:
                raise
            self.listener(failure.finding.as_warning())
            return None
        self.downloads_left = left - 1
        machine = detect()
        self.listener(Refitted(machine))
        return with_named_tools(machine, self.choices)[0]
