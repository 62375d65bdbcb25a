"""CPU time and peak memory of `plot` and `table` on a long history, against reading it plainly.

    python tools/bench_history.py --rows 1000000

The rows are copies of a real CartPole row. The plain reader parses each line with `json`, keeps
the keys that a plot needs, and draws nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PLAIN = """
import json, sys
keys = ["time", "num_peers", "global/env_train_steps", "global/SPS", "global/mean_episode_return"]
rows = [{key: row[key] for key in keys} for row in map(json.loads, open(sys.argv[1]))]
"""


def train(savedir: Path) -> None:
    command = ["-m", "elasticrl", "train", "-cn", "cartpole", "total_steps=2e4", "log_interval=99"]
    subprocess.run([sys.executable, *command, f"savedir={savedir}"], cwd=savedir, check=True)


def write_history(savedir: Path, rows: int) -> Path:
    for path in savedir.glob("*.tar"):  # or the history would end at the checkpoint
        path.unlink()
    (file,) = savedir.glob("peers/*/metrics.jsonl")
    row = json.loads(file.read_text().splitlines()[-1])
    start, rest = row.pop("time"), ("global/env_train_steps", "global/mean_episode_return")
    tail = json.dumps({key: value for key, value in row.items() if key not in rest})[1:]
    with file.open("w") as stream:
        for n in range(1, rows + 1):
            head = json.dumps(
                dict(zip(("time", *rest), (start + n, 1024 * n, n % 500), strict=True))
            )
            stream.write(f"{head[:-1]}, {tail}\n")
    return file


def table_seconds(savedir: Path, count: int) -> float:
    """Of a grid of this many runs, which differ from that one in their ids and seeds."""
    import torch  # not before it is needed, since a child's peak memory begins at its parent's

    checkpoint = torch.load(savedir / "checkpoint.tar")
    (file,) = savedir.glob("peers/*/metrics.jsonl")
    rows, own_id = file.read_text(), checkpoint["learner_state"]["progress"]["run_id"]
    with tempfile.TemporaryDirectory() as grid:
        for seed in range(count):
            (peer := Path(grid, str(seed), "peers/peer")).mkdir(parents=True)
            (peer / file.name).write_text(rows.replace(own_id, run_id := f"{seed:016x}"))
            checkpoint["learner_state"]["progress"]["run_id"] = run_id
            checkpoint["flags"]["seed"] = seed
            torch.save(checkpoint, peer.parents[1] / "checkpoint.tar")
        return measure("-m", "elasticrl", "table", grid)[0]


def measure(*arguments: object) -> tuple[float, float]:
    """CPU seconds, and the peak resident size in MB."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--runs", type=int, nargs="*", default=[], help="also time such grids")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder))
        for count in args.runs:
            print(f"table of {count} runs: {table_seconds(Path(folder), count):.2f} CPU-s")
        file = write_history(Path(folder), args.rows)
        print(f"{args.rows:,} rows, {file.stat().st_size / 1e9:.1f} GB")
        commands = {
            "plain": ("-c", PLAIN, file),
            "plot": ("-m", "elasticrl", "plot", folder, "-o", f"{folder}/plot.png"),
            "table": ("-m", "elasticrl", "table", folder),
        }
        for _ in range(args.repeats):
            for name, command in commands.items():
                print("{:6}{:6.1f} CPU-s{:6.0f} MB".format(name, *measure(*command)), flush=True)


if __name__ == "__main__":
    main()
