"""Made-up rows of metrics, and the folders of made-up runs."""

import json

from elasticrl.stats import STANDARD, TOTALS

EPOCH = 1_700_000_000.0
FLAGS = {
    "project": "dungeon",
    "group": "trial",
    "local_name": "ant",
    "log_fmt": "%(message)s",
    "total_steps": 10_000,
    "env": {"name": "CartPole-v1"},
}


def row(steps, second=None, *, leader=True, peers=1, run_id="r1", joined=(0, 0), **statistics):
    """By default the run makes 100 steps a second, and the return is a tenth of the steps."""
    values = {name: 0 if name in TOTALS else None for name in STANDARD}
    values |= {"env_train_steps": steps, "SPS": 100.0, "mean_episode_return": steps / 10}
    values |= statistics
    return {
        "time": EPOCH + (steps / 100 if second is None else second),
        "model_version": steps // 10,
        "num_peers": peers,
        "is_leader": leader,
        "run_id": run_id,
        "joined_time": EPOCH + joined[0],
        "joined_steps": joined[1],
        "checksum": "c",
        **{f"{scope}/{name}": x for scope in ("local", "global") for name, x in values.items()},
        "time/acting": 0.25,
        "time/learning": 0.75,
    }


def life(first, last, *, delay=0, **fields):
    """A row each 100 steps after `first`, logged `delay` seconds later than by default."""
    joined = (first / 100 + delay, first)
    steps = range(first + 100, last + 1, 100)
    return [row(each, each / 100 + delay, joined=joined, **fields) for each in steps]


def write_run(savedir, **rows_by_peer):
    for name, rows in rows_by_peer.items():
        folder = savedir / "peers" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return savedir
