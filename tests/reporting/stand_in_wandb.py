"""Takes wandb's place in a tracker's process. Files in the working directory give it orders.

While `fail-NAME` exists, that call raises; `crash-NAME` kills it, and `hang-NAME` holds it.
Each call that succeeds is a line of `calls.jsonl`.
"""

import json
import os
import time
from pathlib import Path

Settings = dict


def _call(name, value=None):
    Path(f"in-{name}").write_text(str(os.getpid()))
    while Path(f"hang-{name}").exists():
        time.sleep(0.02)
    if Path(f"fail-{name}").exists():
        raise ConnectionError("no route to the server")
    if Path(f"crash-{name}").exists():
        os._exit(1)
    with open("calls.jsonl", "a") as file:
        file.write(json.dumps([name, value]) + "\n")


class Run:
    id, offline, url = "id", False, "the run's page"

    def define_metric(self, *_, **__):
        pass

    def log(self, values):
        _call("log", values["global/env_train_steps"])

    def log_artifact(self, path, **_):
        _call("upload", path)

    def finish(self):
        _call("finish")


def init(**options):
    _call("init", options["id"])
    return Run()
