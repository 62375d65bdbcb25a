"""Scores a snapshot for the peer that started this process, which sends the job down a pipe."""

import json
import pickle
import sys
from pathlib import Path


def main() -> None:
    job = sys.stdin.buffer.read()  # before the slow imports, for which the peer must not wait

    import torch

    from elasticrl.checkpoint.format import read_checkpoint
    from elasticrl.saved import agent_of

    torch.set_num_threads(1)
    snapshot, answer, episodes, device, given = pickle.loads(job)
    agent = agent_of(read_checkpoint(snapshot), snapshot, given=given)
    Path(answer).write_text(json.dumps(agent.evaluate(episodes, device=device)))


if __name__ == "__main__":
    main()
