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


def write_history(savedir: Path, rows: int) -> Path:
    train = ["-m", "elasticrl", "train", "-cn", "cartpole", "total_steps=2e4", "log_interval=99"]
    subprocess.run([sys.executable, *train, f"savedir={savedir}"], cwd=savedir, check=True)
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
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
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
