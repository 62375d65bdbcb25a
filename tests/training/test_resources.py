import subprocess
import sys

SCRIPT = """
import gc, psutil
from elasticrl.training.resources import MemorySweeper, keep_freed_memory

keep_freed_memory()
gc.disable()
cycle = [b"x" * (200 << 20)]
cycle.append(cycle)
del cycle
for interval in (3600, 0):
    before = psutil.Process().memory_info().rss
    MemorySweeper(interval).sweep_if_due()
    print((before - psutil.Process().memory_info().rss) >> 20)
"""


def test_a_sweep_hands_back_garbage_once_it_is_due():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    early, due = map(int, done.stdout.split())
    assert early < 20
    assert due > 180
