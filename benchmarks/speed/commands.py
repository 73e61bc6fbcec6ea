"""How much two workers gain over one process on the shipped registry.

Run: python benchmarks/workers.py [options of harness run]
"""

import subprocess
import sys
import tempfile
import time


def seconds(workers: int) -> float:
    with tempfile.TemporaryDirectory() as empty:
        start = time.perf_counter()
        command = [sys.executable, "-m", "harness", "run", "-n", str(workers), *sys.argv[1:]]
        subprocess.run(command, cwd=empty, check=True, capture_output=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    serial, parallel = seconds(0), seconds(2)
    print(f"-n 0: {serial:.0f} s; -n 2: {parallel:.0f} s; {serial / parallel:.2f} times faster")
