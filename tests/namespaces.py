"""Two hosts on this machine: network namespaces joined by a veth pair, with no route to anything else."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    address: str
    # The namespace has no name, and goes with this process, even if the tests are killed.
    holder: int

    def command(self, *arguments):
        return ["nsenter", f"--target={self.holder}", "--net", *map(str, arguments)]

    def ip(self, arguments):
        subprocess.run(self.command("ip", *arguments.split()), check=True)


def why_no_namespaces():
    if missing := [program for program in ("unshare", "nsenter", "ip") if not shutil.which(program)]:
        return f"needs {', '.join(missing)}, from util-linux and iproute2"
    trial = subprocess.run(["unshare", "--net", "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"cannot make a network namespace: {trial.stderr.strip()}" if trial.returncode else None


@contextmanager
def two_hosts():
    with ExitStack() as stack:
        hosts = []
        for address in ("192.0.2.1", "192.0.2.2"):
            hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            holder = stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline(), "the namespace was not made"
            hosts.append(Host(address, holder.pid))
        hosts[0].ip(f"link add wire type veth peer name wire netns {hosts[1].holder}")
        for host in hosts:
            host.ip(f"address add {host.address}/24 dev wire")
            host.ip("link set wire up")
            host.ip("link set lo up")
        yield hosts
