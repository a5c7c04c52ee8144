"""The process that runs a server, records how each run ends, and restarts it if asked to."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from typing import Any

import pynvml

from llamakiln.machine.nvml import ask, nvml_session
from llamakiln.machine.telemetry import card_handles, memory_held
from llamakiln.machine.xids import Xid, XidWatch
from llamakiln.server.supervisor import records
from llamakiln.server.supervisor.child import Child
from llamakiln.server.supervisor.health import is_ready
from llamakiln.server.supervisor.identity import ProcessId
from llamakiln.server.supervisor.logs import RotatingLog
from llamakiln.server.supervisor.records import Ending, Fault, Orders, RestartPolicy, Run, Server
from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.text import describe_exit

_PATIENCE_SECONDS = 5
_EVERY_SECONDS = 1

_TICK_SECONDS = 0.2
_WEIGH_SECONDS = 5
_SAVE_SECONDS = 10
_XID_LAG_SECONDS = 0.2
_ASKED_TO_LEAVE = (0, -signal.SIGTERM, -signal.SIGINT)
_CANNOT_RUN = 127  # as a shell reports it


class GpuWatch:
    """On a thread of its own, because a wedged driver blocks its callers for good."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self.pids: set[int] = set()
        self._uuids = uuids
        self._peaks: dict[str, int] = {}
        self._xids: tuple[Xid, ...] | None = None
        self._listening, self._over = threading.Event(), threading.Event()
        self._watching = in_background(self._watch)
        self._listening.wait(_PATIENCE_SECONDS)  # only Xids after registration arrive

    @property
    def peaks(self) -> dict[str, int]:
        return self._peaks.copy()

    def finish(self) -> tuple[Xid, ...] | None:
        self._over.set()
        wait([self._watching], _PATIENCE_SECONDS)
        return self._xids

    def _watch(self) -> None:
        with contextlib.ExitStack() as stack:
            cards: dict[str, Any] = {}
            with contextlib.suppress(pynvml.NVMLError):
                stack.enter_context(nvml_session())
                cards = self._cards()
            xids = XidWatch(cards.values())
            self._listening.set()
            while not self._over.wait(_EVERY_SECONDS):
                xids.collect()
                self._weigh(cards)
            self._xids = xids.finish()

    def _cards(self) -> dict[str, Any]:
        """The server's cards, or all of them where those are not known."""
        handles = (card for card in card_handles() if card is not None)
        every = {ask("nvmlDeviceGetUUID", card) or "": card for card in handles}
        return {uuid: card for uuid, card in every.items() if uuid in self._uuids} or every

    def _weigh(self, cards: dict[str, Any]) -> None:
        for uuid, card in cards.items():
            if held := memory_held(card, self.pids):
                self._peaks[uuid] = max(held, self._peaks.get(uuid, 0))


class EvidenceKeeper:
    """Has another process note beside the build what a run shows, so that this one stays small."""

    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._requests_noted = 0
        self._noting: list[Future[None]] = []

    def during(self, run: Run) -> None:
        """Twice at most, since the server should have the processor."""
        if any(self._requests_noted < n <= run.requests for n in (1, records.ENOUGH_REQUESTS)):
            self._requests_noted = run.requests
            self._noting.append(in_background(lambda: self._note(run)))

    def after(self, run: Run) -> None:
        wait(self._noting)
        if run.failed or self._requests_noted < min(run.requests, records.ENOUGH_REQUESTS):
            self._note(run)
        self._requests_noted, self._noting = 0, []

    def _note(self, run: Run) -> None:
        orders = self._orders
        if orders.machine:
            facts = {"run": asdict(run), "machine": orders.machine, "log": str(orders.log)}
            facts["expects_gpu"] = orders.launch["expects_gpu"]
            _ask_helper("llamakiln.server.evidence", given=json.dumps(facts))


def _ask_helper(module: str, *arguments: str, given: str = "") -> bytes:
    argv = [sys.executable, "-P", "-m", module, *arguments]
    try:
        return subprocess.run(argv, input=given.encode(), capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""


class Supervisor:
    def __init__(self, orders: Orders) -> None:
        """Raises OSError where the record or the log cannot be written."""
        self._orders = orders
        self._stop_asked = False
        self._evidence = EvidenceKeeper(orders)
        myself = ProcessId.of(os.getpid())
        assert myself
        self._log = RotatingLog(orders.log)
        self._server = Server(
            folder=orders.folder,
            log=orders.log,
            url=orders.url,
            launch=orders.launch,
            state="loading",
            supervisor=myself,
            run=self._new_run(),
            history=orders.history,
        )
        for ending in (signal.SIGTERM, signal.SIGINT):
            signal.signal(ending, self._ask_to_stop)
        # A handler, not SIG_IGN, which the server would inherit.
        signal.signal(signal.SIGHUP, lambda *_: None)
        (orders.folder / records.LAST_WORD).unlink(missing_ok=True)
        records.save_server(self._server)
        self._saved_as = self._stamp_of_record()

    def supervise(self, announce: Callable[[], None]) -> None:
        """Returns when the server has ended for good. `announce` follows its first start."""
        policy = self._orders.restarts or RestartPolicy(delays=())
        while True:
            run = self._run_once(announce)
            if self._orders.history:
                with contextlib.suppress(OSError):
                    records.file_run(run, self._orders.history)
            self._evidence.after(run)
            if not run.failed:
                self._update(state="stopped", run=run, process=None)
                return
            crashes = policy.streak(self._server.crashes, run)
            delay = policy.delay(crashes)
            if delay is None:
                gave_up = bool(self._orders.restarts and crashes[0].ready and not run.failed_member)
                self._update(
                    state="failed", run=run, process=None, crashes=crashes, gave_up=gave_up
                )
                return
            if len(crashes) == 1:
                with contextlib.suppress(OSError):
                    shutil.copy(self._orders.log, self._orders.folder / records.FIRST_CRASH_LOG)
            self._update(state="restarting", run=run, process=None, crashes=crashes)
            if not self._wait(delay):
                self._update(state="stopped")
                return
            with contextlib.suppress(OSError):
                earlier, self._log = self._log, RotatingLog(self._orders.log)
                earlier.close()
            self._update(state="loading", run=self._new_run())

    def _new_run(self) -> Run:
        now, launch = time.time(), self._orders.launch
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now))
        name = f"{stamp}-{int(now % 1 * 1000):03}-{os.urandom(4).hex()}"
        return Run(id=name, profile=launch["profile"], build=launch["build"], started=now)

    def _run_once(self, announce: Callable[[], None]) -> Run:
        cards = GpuWatch(self._orders.launch["gpus"])
        try:
            child = Child(self._orders, self._server.run, self._log)
        except (OSError, ValueError) as failure:
            self._note(f"cannot start {self._orders.launch['program']}: {failure}")
            run = replace(self._server.run, status=_CANNOT_RUN, error=_why_not_started(failure))
            return self._conclude(run, cards, False)
        self._update(process=child.process, members=child.members.records)
        announce()
        self._attend(child, cards)
        if lost := child.members.lost:
            self._note(f"stopping, for want of {lost.name}")
            child.end(self._orders.grace)
            run = replace(child.run, status=lost.status, failed_member=lost.name)
            return self._conclude(run, cards, False)
        stopped = child.status is None
        if stopped:
            child.weigh()
            self._update(state="stopping")
        child.end(self._orders.grace if stopped else 1)
        return self._conclude(replace(child.run, status=child.status), cards, stopped)

    def _attend(self, child: Child, cards: GpuWatch) -> None:
        """Keep the log and the record up to date until the server ends or must stop."""
        next_probe = next_weighing = next_saving = next_mending = 0.0
        while child.status is None and not (self._must_stop() or child.members.lost):
            child.copy_output(_TICK_SECONDS if child.run.ready else _TICK_SECONDS / 4)
            now = time.monotonic()
            if now >= next_weighing:
                cards.pids, next_weighing = child.weigh(), now + _WEIGH_SECONDS
            if now >= next_mending:
                self._mend_record()
                next_mending = now + _EVERY_SECONDS
            child.members.look()
            if child.members.records != self._server.members:
                self._update(members=child.members.records)
            if child.run.ready is None and now >= next_probe and child.members.are_ready:
                if is_ready(self._orders.url) and child.status is None:
                    child.run = replace(child.run, ready=time.time())
                    cards.pids = child.weigh()
                    self._update(state="ready", run=child.run)
                next_probe = time.monotonic() + _TICK_SECONDS / 2
            run = replace(child.run, peak_gpu_bytes=cards.peaks)
            self._evidence.during(run)
            first_answer = run.requests and not self._server.run.requests
            if run != self._server.run and (now >= next_saving or first_answer):
                self._update(run=run)
                next_saving = now + _SAVE_SECONDS

    def _conclude(self, run: Run, cards: GpuWatch, stopped: bool) -> Run:
        ended, ending = time.time(), _ending(run, stopped)
        run = replace(run, ended=ended, ending=ending, peak_gpu_bytes=cards.peaks)
        if run.failed:
            time.sleep(_XID_LAG_SECONDS)
        run = replace(run, xids=cards.finish())
        for xid in dict.fromkeys(run.xids or ()):
            self._note(xid.kernel_line)
        if not run.failed:
            self._note("llama-server was stopped")
            return run
        self._note(f"llama-server {describe_exit(run.status or 0)}")
        return replace(run, error=run.error or self._first_error(run.status or 0))

    def _first_error(self, status: int) -> Fault | None:
        """Another process reads the log, so that this one stays small."""
        if self._orders.history is None:
            return None  # whoever runs a trial reads its log
        answer = _ask_helper("llamakiln.server.endings", str(self._orders.log), str(status))
        try:
            found = json.loads(answer)
        except ValueError:
            return None
        return Fault(**found) if found else None

    def _note(self, text: str) -> None:
        self._log.write(os.fsencode(f"llamakiln: {text}\n"))

    def _update(self, **changes: Any) -> None:
        self._server = replace(self._server, **changes)
        try:
            records.save_server(self._server)
            self._saved_as = self._stamp_of_record()
        except OSError:  # a full disk must not take the server down
            self._saved_as = None
            if not self._server.alive:
                run = self._server.run
                records.leave_last_word(
                    self._orders.folder, self._server.state, run.ending, run.status
                )

    def _stamp_of_record(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = (self._orders.folder / records.RECORD).stat()
            return status.st_size, status.st_mtime_ns
        return None

    def _mend_record(self) -> None:
        """Without it nobody would know that the server runs."""
        if self._saved_as is None or self._saved_as != self._stamp_of_record():
            self._update()

    def _ask_to_stop(self, *_: object) -> None:
        self._stop_asked = True

    def _must_stop(self) -> bool:
        owner = self._orders.owner
        return self._stop_asked or (owner is not None and not owner.alive)

    def _wait(self, seconds: float) -> bool:
        """Whether the time passed with no order to stop."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._must_stop():
            time.sleep(_TICK_SECONDS / 4)
        return not self._must_stop()


def _why_not_started(failure: Exception) -> Fault | None:
    if not isinstance(failure, FileNotFoundError | NotADirectoryError | PermissionError):
        return None
    message = f"The server could not be started. {failure.filename}: {failure.strerror}."
    return Fault(records.NOT_STARTED, message)


def _ending(run: Run, stopped: bool) -> Ending:
    if stopped:
        return "stopped"
    if run.ready is None:
        return "failed-to-start"
    return "exited" if run.status in _ASKED_TO_LEAVE else "crashed"


def _hold_lock(orders: Orders) -> None:
    """The descriptor stays open, and so the lock held, for as long as this process lives."""
    descriptor = os.open(orders.folder / records.LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    for _ in range(40):  # a supervisor on its way out, or a reader tidying up, holds it briefly
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
    raise OSError(errno.EWOULDBLOCK, "Another supervisor holds the lock")


def _let_go() -> None:
    """Closing the pipes tells the starter that the record is there."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    os.close(nowhere)


def main() -> None:
    orders = Orders.from_json(sys.stdin.read())
    if os.fork():  # so that the starter is left no child to reap
        os._exit(0)
    os.chdir("/")
    try:
        orders.folder.mkdir(parents=True, exist_ok=True)
        _hold_lock(orders)
        supervisor = Supervisor(orders)
    except OSError as failure:
        sys.stdout.write(json.dumps([failure.errno, failure.strerror, str(orders.folder)]))
        return
    supervisor.supervise(announce=_let_go)
    if orders.owner and not orders.owner.alive:
        shutil.rmtree(orders.folder, ignore_errors=True)


if __name__ == "__main__":
    main()
