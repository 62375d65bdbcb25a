"""Reads what the real wandb client, offline, and TensorBoard's writer left on disk."""

import json
import struct
from dataclasses import dataclass

BLOCK, HEADER = 32768, struct.Struct("<IHB")
WHOLE, LAST_PART = 1, 4


@dataclass
class OfflineRun:
    records: list

    def of_kind(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    @property
    def run(self):
        return self.of_kind("run")[0]

    @property
    def config(self):
        return _items(self.run.config.update)

    @property
    def history(self):
        return [_items(entry.item) for entry in self.of_kind("history")]


def wandb_runs(folder):
    """The runs under a folder, oldest first."""
    runs = [OfflineRun(list(_records(path))) for path in folder.rglob("offline-run-*/*.wandb")]
    return sorted(runs, key=lambda each: each.run.start_time.ToNanoseconds())


def _records(path):
    """The file is a LevelDB log: a short preamble, then blocks of records that may be split."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, parts = path.read_bytes(), []
    for start in range(0, len(data), BLOCK):
        block, offset = data[start : start + BLOCK], 0 if start else 7
        while offset + HEADER.size <= len(block):
            _, size, kind = HEADER.unpack_from(block, offset)
            offset += HEADER.size + size
            parts.append(block[offset - size : offset])
            if kind in (WHOLE, LAST_PART):
                yield Record.FromString(b"".join(parts))
                parts = []


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def tensorboard_curves(folder):
    """(step, value) pairs by tag, as TensorBoard would show them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}
