"""Run a real SLURM cluster on this machine's loopback ports, until Ctrl-C or SIGTERM.

It needs root, and: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge

example:
  python tools/slurm/cluster.py --nodes 2     then, in another shell, the line that it prints
"""

import argparse
import contextlib
import getpass
import os
import secrets
import shutil
import signal
import socket
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

DAEMON_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin"
GRACE_SECONDS = 20


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def write_config(folder: Path, nodes: list[str]) -> Path:
    controller_port, *ports = free_ports(1 + len(nodes))
    host = socket.gethostname().partition(".")[0]
    lines = [
        f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} "
        "CPUs=16 RealMemory=16000"
        for node, port in zip(nodes, ports, strict=True)
    ]
    text = string.Template(Path(__file__).with_name("slurm.conf.in").read_text()).substitute(
        user=getpass.getuser(),
        folder=folder,
        host=host,
        port=controller_port,
        nodes="\n".join(lines),
        grace=GRACE_SECONDS,
    )
    (folder / "slurm.conf").write_text(text)
    return folder / "slurm.conf"


def ask(*command: str) -> list[str]:
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def comes_true(condition: Callable[[], object], seconds: float = 60) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def start_daemon(stack: contextlib.ExitStack, folder: Path, name: str, *arguments: str) -> None:
    if not (program := shutil.which(name, path=DAEMON_PATH)):
        sys.exit(f"{name} is not installed. See --help.")
    with (folder / "daemons.out").open("a") as log:
        # Out of Ctrl-C's reach, so that they are still there to cancel the jobs; but if this
        # script is killed, they go too.
        daemon = subprocess.Popen(
            ["setpriv", "--pdeathsig=TERM", program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    stack.callback(daemon.wait)
    stack.callback(daemon.terminate)


def start_munge(stack: contextlib.ExitStack, folder: Path) -> None:
    key = folder / "munge.key"
    key.touch(mode=0o600)
    key.write_bytes(secrets.token_bytes(256))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    start_daemon(stack, folder, "munged", "--foreground", f"--socket={folder}/munge.sock", *files)
    comes_true((folder / "munge.sock").exists)


def cancel_jobs() -> None:
    def queue_is_empty() -> bool:
        if jobs := ask("squeue", "--noheader", "--format=%F"):
            ask("scancel", *jobs)
        return not jobs

    comes_true(queue_is_empty, 30)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=1, help="named node0, node1, ... (default: 1)")
    nodes = [f"node{index}" for index in range(parser.parse_args().nodes)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)  # munged wants everyone to be able to reach its socket
        os.environ["SLURM_CONF"] = str(write_config(folder, nodes))
        start_munge(stack, folder)
        start_daemon(stack, folder, "slurmctld", "-D", "-c")
        for node in nodes:
            (folder / node).mkdir()
            start_daemon(stack, folder, "slurmd", "-D", "-N", node)
        stack.callback(cancel_jobs)
        if not comes_true(lambda: ask("sinfo", "-h", "-p", "low", "-o", "%t") == ["idle"]):
            sys.exit(f"The nodes did not come up:\n{(folder / 'daemons.out').read_text()}")
        print(f"export SLURM_CONF={os.environ['SLURM_CONF']}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
