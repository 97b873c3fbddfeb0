"""The cases that `test_devices.py` runs on claimed devices, and `test_gpu.py` on a real one."""

import calls
import pytest
import tiny

RUN_NO_MODEL = {"baselines", "check", "hard_questions", "instructed", "load", "toy"}
RUN_NO_MODEL |= {"greater_than_pairs", "ioi_pairs"}
ON_THE_TOY = [case for case in calls.CALLS if case not in RUN_NO_MODEL and not case.startswith("read_")]
ON_ANY_MODEL = ["causal_map", "collect", "drift", "generate", "lm_eval_model", "patch, by gradient", "score"]
# TransformerLens 3 cannot load a tiny Gemma.
FAMILIES = [family for family in tiny.FAMILIES if not (tiny.HOOKED and family == "gemma2")]
CASES = [("toy", case) for case in ON_THE_TOY] + [
    (family, case) for family in FAMILIES for case in ON_ANY_MODEL
]

every_case = pytest.mark.parametrize(("family", "case"), CASES)
every_toy_case = pytest.mark.parametrize("case", ON_THE_TOY)
needs_the_bridge = pytest.mark.skipif(tiny.HOOKED, reason="device_map needs TransformerLens 4")
