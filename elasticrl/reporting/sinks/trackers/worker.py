"""A tracker's process: answers one line of JSON for each, on the socket that is its input."""

import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback

from elasticrl.reporting.sinks.trackers.clients import CLIENTS, Client
from elasticrl.signals import ignore_leave_signals

#: How long a client may go on sending after its peer has been killed.
SECONDS_AS_ORPHAN = 5.0


def serve(client: Client, connection: socket.socket) -> None:
    with connection.makefile("rw") as channel:
        while (line := channel.readline()).endswith("\n"):
            method, arguments = json.loads(line)
            try:
                reply = {"note": getattr(client, method)(**arguments)}
            except Exception as error:
                traceback.print_exc()
                reply = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(reply), file=channel, flush=True)


def _die_after_peer(connection: socket.socket) -> None:
    """On a thread, since the client may hang."""
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    hang_up.poll()
    time.sleep(SECONDS_AS_ORPHAN)
    os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    ignore_leave_signals()  # SLURM signals every process of a job; the last row is yet to come
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_die_after_peer, args=(connection,), daemon=True).start()
    serve(CLIENTS[sys.argv[1]](), connection)


if __name__ == "__main__":
    main()
