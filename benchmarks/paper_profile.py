"""Where the benchmark's small `workbench paper` spends its time: each step, with all that it calls."""

import cProfile
import os
import pstats
import tempfile
from pathlib import Path

from released import cut_model, paper_run
from timing import Setup

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["WORKBENCH_CACHE"] = cache
        cut_model(Setup(), folder)
        with cProfile.Profile() as profile:
            paper_run(Setup(folder))
    steps = {
        f"{Path(file).name}: {name}": seconds
        for (file, _, name), (*_, seconds, _) in pstats.Stats(profile).stats.items()
        if "workbench" in Path(file).parts
    }
    for name in sorted(steps, key=steps.get, reverse=True)[:60]:
        print(f"{steps[name] / steps['studies.py: paper']:4.0%}  {name}")
