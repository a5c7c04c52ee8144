"""What real servers answered and logged during a few kinds of work, polled twice a second.

To record a generation again: PYTHONPATH=scripts:tests python -m support.recordings dec
"""

import contextlib
import gzip
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llamakiln.findings import Cancelled
from llamakiln.server import servers
from llamakiln.server.supervisor.logs import Tail
from support import lab
from support.serving import generate, launch_for, together

GENERATIONS = ("aug", "apr", "dec", "ik")
FOLDER = Path(__file__).parents[1] / "data/replies"
SECRET_PROMPT = "The glaze recipe is a family secret. "


def recording(generation):
    """Its /props, and for each kind of work the frames and the server's own timings."""
    return json.loads(gzip.decompress((FOLDER / f"{generation}.json.gz").read_bytes()))


def _cancelled_then_long_prompt(client):
    cancel, pieces = threading.Event(), []

    def count(piece):
        pieces.append(piece)
        if len(pieces) == 60:
            cancel.set()

    with contextlib.suppress(Cancelled):
        generate(client, 900, id_slot=0, on_text=count, cancel=cancel)
    return [generate(client, 40, SECRET_PROMPT * 100, id_slot=0)]


_WORK = {
    "one": lambda client: [generate(client, 250)],
    "four": lambda client: together(4, lambda: generate(client, 150)),
    "short": lambda client: [generate(client, 8) for _ in range(20)],
    "cancelled": _cancelled_then_long_prompt,
}


def _frame(client, tail, began):
    slots = [{**slot, "params": {}} for slot in client.get("/slots", 120)]
    moment = round(time.monotonic() - began, 4)
    metrics = [line for line in client.text("/metrics", 120).splitlines() if line[0] != "#"]
    return {"time": moment, "slots": slots, "metrics": "\n".join(metrics), "log": tail.read()}


def _record(client, tail, work):
    began = time.monotonic()
    frames = [_frame(client, tail, began)]
    with ThreadPoolExecutor(1) as pool:
        timings, left = pool.submit(work, client), 4
        while left:
            time.sleep(0.5)
            left -= timings.done()
            frames.append(_frame(client, tail, began))
    return {"frames": frames, "timings": [each.model_dump() for each in timings.result()]}


def record(generation, program, *flags):
    launch = launch_for(program, lab.model_file(), "-np", 4, "-b", 128, "--metrics", *flags)
    with servers.trial_server(launch) as server:
        client = servers.client_for(servers.wait_ready(server))
        tail = Tail(server.log, backlog=0)
        recorded = {name: _record(client, tail, work) for name, work in _WORK.items()}
        recorded["props"] = client.get("/props")
    text = json.dumps(recorded).replace(str(lab.model_file().parent), "/models")
    (FOLDER / f"{generation}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    record(sys.argv[1], lab.component(f"server-{sys.argv[1]}") / "bin/llama-server", "--slots")
