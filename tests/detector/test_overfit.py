import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.mark.gpu
def test_both_variants_overfit_the_photographs_alike(real_data, request):
    def train(variant):
        command = [sys.executable, "-m", "tests.detector.overfit", variant, real_data / "coco"]
        printed = subprocess.check_output(command, cwd=request.config.rootpath, text=True, timeout=500)
        print(variant, printed)
        return json.loads(printed)

    with ThreadPoolExecutor() as pool:
        reference, tuned = pool.map(train, ["reference", "tuned"])
    assert tuned["losses"] == pytest.approx(reference["losses"], rel=0.1)
    for run in (reference, tuned):
        assert run["losses"][-1] < 0.6 * run["losses"][0]
        assert run["recall"] > 0.7
