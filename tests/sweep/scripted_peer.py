"""Stands in for a peer where a test needs a known curve. It imports nothing heavy.

Its metric is `env.kwargs.x` throughout. `env.kwargs.does` says how it ends.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

settings = dict(word.split("=", 1) for word in sys.argv[1:])
savedir = Path(settings["savedir"].strip("'"))
value, does = float(settings["env.kwargs.x"]), settings.get("env.kwargs.does", "finish")
is_first_life = not (savedir / "peers").exists()
signal.signal(signal.SIGTERM, signal.SIG_IGN if does == "hang" else lambda *_: sys.exit(75))
(folder := savedir / "peers" / str(os.getpid())).mkdir(parents=True)

if does == "refuse":
    sys.exit("a warning\nelasticrl: That will not do.")
if does == "meet":
    while len(list(savedir.parent.glob("*/peers/*"))) < 2:
        time.sleep(0.02)

# A poor trial gets half way, and then waits to be stopped.
lingers = value < 0 or does == "hang" or (does == "linger" and is_first_life)
joined = time.time()
with (folder / "metrics.jsonl").open("w") as file:
    for tenth in range(1, 6 if lingers else 11):
        row = {"time": joined + tenth, "joined_time": joined, "joined_steps": 0}
        row |= {"global/env_train_steps": 100 * tenth, "global/mean_episode_return": value}
        print(json.dumps(row), file=file)
if does == "die" or (does == "preempted" and is_first_life):
    os.kill(os.getpid(), signal.SIGKILL if does == "die" else signal.SIGTERM)
if lingers:
    time.sleep(120)
