"""Which commit to try next. Every build is dear, so the likeliest culprits come first."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from llamakiln.builder.history import Commit
from llamakiln.experiments.experiment import CommitState

Verdict = Literal["good", "bad", "skip"]
Verdicts = Mapping[str, Verdict]

# How likely a commit is to be the culprit. Uncompiled ones count too, as a path can mislead.
_CUDA, _COMPILED, _UNCOMPILED = 8000, 1000, 1


def weight(commit: Commit) -> int:
    if "cuda" in commit.areas:
        return _CUDA
    return _COMPILED if commit.areas else _UNCOMPILED


class Range:
    """The commits that the bad end has and the good end lacks, parents first.

    A set of them is an integer with one bit for each, so that long ranges stay quick.
    """

    def __init__(self, commits: Sequence[Commit]) -> None:
        self.commits = commits
        self._place = {commit.hash: place for place, commit in enumerate(commits)}
        self._history: dict[str, int] = {}
        self._by_weight = dict.fromkeys((_CUDA, _COMPILED, _UNCOMPILED), 0)
        for place, commit in enumerate(commits):
            history = 1 << place
            for parent in commit.parents:
                history |= self._history.get(parent, 0)
            self._history[commit.hash] = history
            self._by_weight[weight(commit)] |= 1 << place

    def suspects(self, verdicts: Verdicts) -> list[Commit]:
        """Those that can still be the first bad commit. The last of them is known to be bad."""
        return self._members(self._suspects(verdicts))

    def states(self, verdicts: Verdicts, trying: str | None) -> tuple[CommitState, ...]:
        """Of every commit. One that is no suspect is good, unless it comes after a bad one."""
        suspects = self.suspects(verdicts)
        unsettled, earliest_bad = (
            {one.hash for one in suspects[:-1]},
            self._place[suspects[-1].hash],
        )

        def state(commit: str) -> CommitState:
            if commit == trying:
                return "trying"
            if commit in verdicts:
                return verdicts[commit]
            if commit in unsettled:
                return "suspect"
            return "bad" if self._history[commit] >> earliest_bad & 1 else "good"

        return tuple(state(commit.hash) for commit in self.commits)

    def _suspects(self, verdicts: Verdicts) -> int:
        bad = (one for one, verdict in verdicts.items() if verdict == "bad" and one in self._place)
        earliest = min(bad, key=self._place.__getitem__, default=self.commits[-1].hash)
        suspects = self._history[earliest]
        for commit, verdict in verdicts.items():
            # A good commit after a bad one means a fix in between, and clears nothing.
            cleared = self._history.get(commit, 0) if verdict == "good" else 0
            if not cleared >> self._place[earliest] & 1:
                suspects &= ~cleared
        return suspects

    def _members(self, bits: int) -> list[Commit]:
        return [commit for place, commit in enumerate(self.commits) if bits >> place & 1]

    def _mass(self, bits: int) -> int:
        return sum(each * (bits & those).bit_count() for each, those in self._by_weight.items())

    def next_to_try(self, verdicts: Verdicts) -> str | None:
        """None once nothing more can be learnt."""
        bits = self._suspects(verdicts)
        suspects = self._members(bits)
        untried = [commit for commit in suspects if commit.hash not in verdicts]
        if not untried:
            # With merges, a culprit's parent may have been cleared only through a later commit.
            parents = suspects[0].parents if len(suspects) == 1 else ()
            return next((parent for parent in parents if parent not in verdicts), None)
        whole, favourite = self._mass(bits), max(suspects, key=weight)
        if 2 * weight(favourite) > whole:
            proof = {"bad": favourite.parents, None: (favourite.hash,)}
            for commit in proof.get(verdicts.get(favourite.hash), ()):
                if commit in (one.hash for one in untried):
                    return commit
        skipped = [self._place[one.hash] for one in suspects if verdicts.get(one.hash) == "skip"]

        def worth(commit: Commit) -> float:
            before = self._mass(bits & self._history[commit.hash])
            # What does not build tends to stay broken for a few commits.
            away = min((abs(self._place[commit.hash] - one) for one in skipped), default=None)
            builds = 1 if away is None else away / (away + len(suspects) / 8)
            return min(before, whole - before) * builds

        return max([one for one in untried if one.areas] or untried, key=worth).hash

    def builds_left(self, verdicts: Verdicts) -> int:
        """About how many more it will take."""
        suspects = self.suspects(verdicts)
        whole = sum(map(weight, suspects))
        bits = -sum(weight(one) / whole * math.log2(weight(one) / whole) for one in suspects)
        return min(sum(one.hash not in verdicts for one in suspects), math.ceil(bits) + 1)

    def last_good(self, verdicts: Verdicts) -> list[str]:
        """The good commits on which the answer rests."""
        parents = (parent for one in self.suspects(verdicts) for parent in one.parents)
        return [parent for parent in dict.fromkeys(parents) if verdicts.get(parent) == "good"]
