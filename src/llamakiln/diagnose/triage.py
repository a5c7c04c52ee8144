"""Following a log's story: what was retried, what was fatal, and in which attempt."""

from dataclasses import dataclass, field, replace

from llamakiln.diagnose.scanner import Clue, Hit, Landmark
from llamakiln.findings.catalogue import Cause, causes


@dataclass(frozen=True)
class Sighting:
    cause: Cause
    hit: Hit
    proved: bool
    attempt: int
    """Counts the times that the program started again after failing."""


@dataclass(frozen=True)
class Failure:
    first_error: Hit
    end: Hit


class Sightings(dict[str, Sighting]):
    """Each cause once: its first proof, else its first symptom."""

    def keep(self, new: Sighting) -> None:
        known = self.get(new.cause.id)
        if not known or (new.proved and not known.proved):
            self[new.cause.id] = new
        elif new.hit.line == known.hit.line and not known.hit.name:
            self[new.cause.id] = replace(known, hit=replace(known.hit, name=new.hit.name))

    def take_over(self, others: "Sightings") -> None:
        for sighting in others.values():
            self.keep(sighting)
        others.clear()


@dataclass
class Triage:
    errors: Sightings = field(default_factory=Sightings)
    warnings: Sightings = field(default_factory=Sightings)
    failure: Failure | None = None
    loose_error: Hit | None = None
    """An error of no known cause that no success has followed."""
    serving: bool = False

    _unless_retried: Sightings = field(default_factory=Sightings)
    _if_fatal: Sightings = field(default_factory=Sightings)
    _suspect: Hit | None = None
    _attempt: int = 0
    _failed: bool = False
    _building: bool = False
    _served: bool = False

    def wants(self, meaning: Clue | Landmark) -> bool:
        if meaning is Landmark.SERVING:
            return not self.serving
        if isinstance(meaning, Landmark):
            return not (self.failure and meaning in (Landmark.SUSPECT, Landmark.ERROR))
        if meaning.strength == "warnings":
            return meaning.cause.id not in self.warnings
        known = self.errors.get(meaning.cause.id)
        return not known or (meaning.proves and not known.proved)

    def take(self, hit: Hit) -> None:
        match hit.meaning:
            case Clue() as clue:
                self._weigh(clue, hit)
            case Landmark.SUSPECT:
                self._suspect = self._suspect or hit
            case Landmark.ERROR:
                self._suspect = self._suspect or hit
                self.loose_error = self.loose_error or hit
            case Landmark.FAILED:
                self._fail(hit)
            case Landmark.RETRYING:
                self._forgive()
            case Landmark.SUCCEEDED:
                self._forgive()
                self._begin()
                self.serving = not self._building
                self._served |= self.serving
            case Landmark.SERVING:
                self.serving = self._served = True
            case Landmark.STARTING:
                self._begin()
                self._building = False
            case Landmark.BUILDING:
                # Not a new attempt: a parallel build goes on after one job has failed.
                self._building, self.serving = True, False

    def finish(self) -> None:
        """The log has ended, and no recovery came."""
        if self._failed:
            self._blame()
        self.errors.take_over(self._unless_retried)
        if not (self.errors or self.failure or self._served):
            # Going without a card is only a warning where the log shows that the server ran.
            self.errors.update({n: one for n, one in self.warnings.items() if one.cause.survivable})
        for seen in list(self.errors.values()):
            if self._building and seen.cause.during_build:
                del self.errors[seen.cause.id]
                self.errors.keep(replace(seen, cause=causes()[seen.cause.during_build]))

    def _weigh(self, clue: Clue, hit: Hit) -> None:
        sighting = Sighting(clue.cause, hit, clue.proves, self._attempt)
        if clue.strength == "warnings":
            self.warnings.keep(sighting)
        elif clue.strength == "if_fatal":
            self._if_fatal.keep(sighting)
        elif clue.strength == "signs" or self._failed:
            if not clue.cause.survivable:
                self.errors.take_over(self._unless_retried)
            self.errors.keep(sighting)
        else:
            self._unless_retried.keep(sighting)

    def _fail(self, hit: Hit) -> None:
        # Ninja names the job that failed before it shows the compiler's own words.
        first_error = (self._building and self.loose_error) or self._suspect or hit
        self.failure = self.failure or Failure(first_error, hit)
        self._failed = True
        self._blame()

    def _blame(self) -> None:
        explained = [*self.errors.values(), *self._unless_retried.values()]
        if all(seen.cause.survivable or seen.cause.id in self._if_fatal for seen in explained):
            self.errors.take_over(self._if_fatal)
        self.errors.take_over(self._unless_retried)

    def _forgive(self) -> None:
        self._unless_retried.clear()
        self._if_fatal.clear()
        self._suspect = self.loose_error = None

    def _begin(self) -> None:
        self._attempt += self._failed
        self._failed = self.serving = False
