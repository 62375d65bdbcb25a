"""Imports torch once, then forks a broker or a peer for each line of JSON on its input.

It opens no socket and starts no thread itself, so its children are as good as fresh processes.
"""

import ctypes
import gc
import json
import os
import select
import signal
import sys
from pathlib import Path

from tests.cluster import peer

PR_SET_PDEATHSIG = 1


def become(spec):
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    log = os.open(Path(spec["folder"]) / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if spec.get("namespace"):
        assert libc.setns(os.open(spec["namespace"], os.O_RDONLY), 0) == 0
    os.environ["ELASTICRL_TOKEN"] = spec["token"]
    sys.exit(peer.main(spec))


def serve():
    gc.freeze()
    folders = {}
    while True:
        if select.select([0], [], [], 0.02)[0]:
            if not (line := sys.stdin.readline()):
                return
            spec = json.loads(line)
            if (pid := os.fork()) == 0:
                become(spec)
            folders[pid] = Path(spec["folder"])
            print(pid, flush=True)
        while folders and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            folder = folders.pop(ended[0])
            if folder.exists():
                (folder / "status").write_text(f"{os.waitstatus_to_exitcode(ended[1])}\n")


if __name__ == "__main__":
    serve()
