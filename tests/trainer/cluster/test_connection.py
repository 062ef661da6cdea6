"""The Ray that a job starts on its own machine."""

from contextlib import suppress

import psutil
import pytest


@pytest.mark.slow
def test_the_embedded_ray_listens_on_the_loopback_alone_and_has_no_dashboard(servers):
    commands, hosts = [], set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # it has ended, and may be a zombie
            command = " ".join(process.cmdline()[:3])
            if "ray" in command.lower():
                commands.append(command)
                hosts |= {
                    connection.laddr.ip for connection in process.net_connections() if connection.status == "LISTEN"
                }
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not [command for command in commands if "dashboard.py" in command]
