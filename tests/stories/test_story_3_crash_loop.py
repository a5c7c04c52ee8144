"""An upgrade that crashes within two requests: the loop stops, with the Xid and the way back."""

import contextlib

from llamakiln.findings import Refused
from llamakiln.profiles.profile import Profile
from llamakiln.server import history, servers
from llamakiln.server.launch import spare_port
from llamakiln.server.preparing import prepare_launch
from llamakiln.server.supervisor.records import RestartPolicy
from llamakiln.store.adopt import adopt
from llamakiln.store.builds import use_build
from support import miniature
from support.lab import model_file
from support.launches import save_profile
from support.serving import eventually, generate, running
from support.tui import opened, shows, until


def next_life(server, pid):
    def ready_again():
        latest = servers.refresh(server)
        return latest if latest.state == "ready" and latest.pid != pid else None

    return eventually(ready_again)


async def test_a_crash_loop_stops_shows_the_xid_and_offers_the_last_good_build(
    tmp_path, nvml, kiln
):
    driver = nvml("rtx5090")
    good = adopt(miniature.ready_server(tmp_path / "good"), "b8679")
    bad = adopt(miniature.ready_server(tmp_path / "bad", "crash"), "b8685")
    profile = save_profile(
        "chat", Profile(model=str(model_file()), port=spare_port(), restart=True)
    )
    with running(prepare_launch("chat", profile, good)) as server:
        generate(servers.client_for(server), 4)

    use_build(bad.name)
    server = servers.start(prepare_launch("chat", profile, bad), restarts=RestartPolicy((0.1, 0.2)))
    pid = None
    for _ in range(3):
        pid = next_life(server, pid).pid
        client = servers.client_for(server)
        generate(client, 4)
        driver.xid(0, 43)
        with contextlib.suppress(Refused):
            generate(client, 4)
    server = servers.wait_ended(server, 120)

    assert (server.state, server.gave_up) == ("failed", True)
    assert [[xid.code for xid in run.xids] for run in server.crashes] == [[43]] * 3
    assert server.crashes[0].error.cause == "gpu-kernel-fault"
    assert [run.ending for run in history.runs("chat")] == ["crashed"] * 3 + ["stopped"]
    assert "Xids: 43" in kiln("ps").stdout
    assert "b8679" in kiln("logs", "chat", "--explain").stdout

    async with opened("monitor") as pilot:
        await until(pilot, "R launches it on b8679")
        assert shows(pilot.app, "crashed 3 times")
        assert shows(pilot.app, "Xids: 43")
        await pilot.press("e")
        await until(pilot, lambda: len(pilot.app.screen_stack) == 2)
        await pilot.press("escape", "R")
        await until(pilot, "chat idle")
    assert servers.stop(servers.require_server("chat")).build == "b8679"
