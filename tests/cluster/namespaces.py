"""Simulated machines, each with a network namespace on a private bridge and a private mount namespace."""

import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

SUBNET = "10.77.0"  # exists only inside the namespaces, which have no route to anything else


@dataclass(frozen=True)
class SimulatedMachine:
    namespace: str
    address: str
    directory: Path  # the path outside the mount namespace
    mount_point: Path  # where `directory` is mounted, hiding the other machines' directories

    @property
    def command_prefix(self):
        """The arguments that run a command in this machine's namespaces and directory."""
        script = 'mount --bind "$0" "$1" && cd "$1" && export TMPDIR="$1" && shift && exec "$@"'
        unshare = ["unshare", "--mount", "--propagation", "private"]
        return [
            "ip",
            "netns",
            "exec",
            self.namespace,
            *unshare,
            "sh",
            "-c",
            script,
            self.directory,
            self.mount_point,
        ]

    def is_listening(self, port):
        return bool(run_ip(f"netns exec {self.namespace} ss -Hltn sport = :{port}"))


def run_ip(arguments):
    """Run `ip` with the space-separated `arguments`, and return its standard output."""
    return subprocess.run(["ip", *arguments.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def create_machines(names, directory, mount_point):
    """Yield a `SimulatedMachine` for each of `names`. The bridge has a separate namespace."""
    prefix = f"prs-spark-{uuid.uuid4().hex[:8]}"
    with ExitStack() as cleanup:

        def add_namespace(name):
            run_ip(f"netns add {prefix}-{name}")
            cleanup.callback(run_ip, f"netns delete {prefix}-{name}")
            return f"{prefix}-{name}"

        bridge_netns = add_namespace("switch")
        run_ip(f"-n {bridge_netns} link add name bridge0 up type bridge")
        machines = []
        for index, name in enumerate(names, 1):
            machine = SimulatedMachine(
                add_namespace(name), f"{SUBNET}.{index}", directory / name, mount_point
            )
            machine.directory.mkdir()
            run_ip(
                f"-n {bridge_netns} link add name port{index} type veth "
                f"peer name eth0 netns {machine.namespace}"
            )
            run_ip(f"-n {bridge_netns} link set port{index} master bridge0 up")
            run_ip(f"-n {machine.namespace} address add {machine.address}/24 dev eth0")
            for device in ("lo", "eth0"):
                run_ip(f"-n {machine.namespace} link set {device} up")
            machines.append(machine)
        yield machines
