"""The loops of docs/training.md give MONAI's values, in one process and under torch.distributed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("monai")

PAGE = Path(__file__).parents[2] / "docs" / "training.md"
# The first example writes a report, and has nothing that the loops need but its import.
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)[1:]
LOOPS = "\n".join(["import fastseg", *EXAMPLES])
RANK_PROGRAM = """
import datetime, json, sys

results = {
    "monai": validate_with_monai(DataLoader(dataset, batch_size=2)),
    "fastseg": validate_with_fastseg(DataLoader(dataset, batch_size=2)),
}
timeout = datetime.timedelta(seconds=300)
dist.init_process_group("gloo", sys.argv[1], timeout, world_size=2, rank=int(sys.argv[2]))
for count in (4, 5):
    cases = dataset[:count]
    loader = DataLoader(cases, batch_size=2, sampler=DistributedSampler(cases, shuffle=False))
    results[f"monai {count}"] = validate_with_monai(loader)
    results[f"fastseg {count}"] = validate_distributed(cases)
dist.barrier()
dist.destroy_process_group()
print(json.dumps(results))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_documented_loops_agree_with_monai(tmp_path):
    command = [sys.executable, "-c", LOOPS + RANK_PROGRAM, (tmp_path / "store").as_uri()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=environment) for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    for output in outputs:
        results = json.loads(output.splitlines()[-1])
        expected = pytest.approx(results["monai"], rel=1e-6)
        assert 0 < results["monai"][0] < 1
        assert results["fastseg"] == expected
        assert results["fastseg 4"] == pytest.approx(results["monai 4"], rel=1e-6)
        # The sampler repeats one of five cases, which only MONAI counts twice.
        assert results["fastseg 5"] == expected
        assert results["monai 5"] != expected
