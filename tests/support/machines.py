"""Machines for tests: namespaces with a network, a host name, processes and folders of their own.

They are joined by a bridge in one more network namespace, the hub, which is for the servers that they share. No
namespace has a route to anywhere else, and nothing listens on the real machine's network.
"""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import traceback
import uuid
from contextlib import ExitStack, contextmanager, suppress

import cloudpickle
import psutil
import pytest

from tests.support.forking import start_fork_server

SUBNET = "192.0.2"  # reserved for examples
HUB_ADDRESS = f"{SUBNET}.254"
CLONE_NEWNET = 0x40000000
ENTER_MACHINE = """
set -e
echo "$1" >/proc/sys/kernel/hostname
mount --bind "$2/hosts" /etc/hosts
if [ -e /etc/resolv.conf ]; then mount --bind /dev/null /etc/resolv.conf; fi
mount -t tmpfs tmpfs /dev/shm
mount --bind "$2" "$3"
cd "$3"
shift 3
"$@"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def processes_in(namespace):
    processes = []
    for pid in ip("netns", "pids", namespace).split():
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    return processes


def kill_processes_in(namespace):
    for process in processes_in(namespace):
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Machine:
    """Its processes see `folder` in place of `hidden`, which is also their home, working and temporary folder."""

    def __init__(self, name, namespace, hub, folder, hidden):
        self.name, self.namespace, self.hub, self.folder, self.hidden = name, namespace, hub, folder, hidden

    def start(self, *command, **variables):
        """Returns the command's process. Its output goes to the files `stdout` and `stderr` in `folder`."""
        namespaces = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "--pid", "--fork", "--mount-proc"]
        enter = ["sh", "-c", ENTER_MACHINE, "sh", self.name, self.folder, self.hidden]
        environment = os.environ | {"HOME": str(self.hidden), "TMPDIR": str(self.hidden)} | variables
        environment.pop("GLOO_SOCKET_IFNAME", None)  # training on one rank in this process sets it to loopback
        with open(self.folder / "stdout", "w") as stdout, open(self.folder / "stderr", "w") as stderr:
            return subprocess.Popen([*namespaces, *enter, *command], env=environment, stdout=stdout, stderr=stderr)

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def processes(self):
        return processes_in(self.namespace)

    def power_off(self):
        """Cuts its link before its processes end, so that no other machine is told of a closed connection."""
        ip("-n", self.hub, "link", "set", self.name, "down")
        kill_processes_in(self.namespace)

    def power_on(self):
        ip("-n", self.hub, "link", "set", self.name, "up")


class Network:
    def __init__(self, hub, machines):
        self.hub, self.machines = hub, machines

    def run_in_hub(self, function, timeout=600):
        """Calls the function in a forked process of the hub, and returns its result. This process stays outside."""
        context = multiprocessing.get_context("forkserver")
        receiver, sender = context.Pipe(duplex=False)
        arguments = (self.hub, cloudpickle.dumps(function), dict(os.environ), sender)
        context.Process(target=_run_in_namespace, args=arguments).start()
        sender.close()
        if not receiver.poll(timeout):
            pytest.fail(f"The function has not returned after {timeout} s.")
        result, failure = receiver.recv()
        if failure:
            pytest.fail(failure, pytrace=False)
        return result


def _run_in_namespace(namespace, pickled_function, environment, sender):
    try:
        # A fork has one thread, so the whole process moves, with all that it starts.
        with open(f"/run/netns/{namespace}") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns failed")
        os.environ.clear()
        os.environ.update(environment)
        start_fork_server()  # of its own, as pytest's forks would be outside
        sender.send((cloudpickle.loads(pickled_function)(), None))
    except BaseException:
        sender.send((None, traceback.format_exc()))


@contextmanager
def private_network(count, folder, hidden):
    """Yields a `Network` of the machines node0, node1 and so on, or skips the test if it cannot be made.

    Each gets a new folder within `folder`, and cannot see what else is within `hidden`. At the end, every process
    in the namespaces is killed, and they are removed.
    """
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs root, and the commands ip (iproute2) and unshare (util-linux)")
    prefix = f"recmill-{uuid.uuid4().hex[:8]}"
    addresses = {f"node{number}": f"{SUBNET}.{number + 1}" for number in range(count)}
    hosts = "".join(f"{address} {name}\n" for name, address in ({"localhost": "127.0.0.1"} | addresses).items())

    with ExitStack() as cleanup:

        def add_namespace(name):
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
            cleanup.callback(kill_processes_in, name)
            ip("-n", name, "link", "set", "lo", "up")
            return name

        try:
            hub = add_namespace(f"{prefix}-hub")
            ip("-n", hub, "link", "add", "switch", "up", "type", "bridge")
            subprocess.run(
                ["unshare", "--uts", "--pid", "--fork", "--mount-proc", "true"], check=True, capture_output=True
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make namespaces and a bridge: {error.stderr}")
        ip("-n", hub, "address", "add", f"{HUB_ADDRESS}/24", "dev", "switch")
        machines = []
        for name, address in addresses.items():
            namespace = add_namespace(f"{prefix}-{name}")
            ip("-n", hub, "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", namespace)
            ip("-n", hub, "link", "set", name, "master", "switch", "up")
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", namespace, "link", "set", "eth0", "up")
            (folder / name).mkdir()
            (folder / name / "hosts").write_text(hosts)
            machines.append(Machine(name, namespace, hub, folder / name, hidden))
        yield Network(hub, machines)
