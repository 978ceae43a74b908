"""A cluster of two nodes, which are network namespaces."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import burnish
from tests.support import REPOSITORY
from tests.support.runs import audit


@pytest.mark.long
def test_two_nodes_train_and_resume_after_a_kill(model, tmp_path):
    both = 'python -m tests.support.two_nodes "$0" "$1" kill; python -m tests.support.two_nodes "$0" "$1"'
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"}
    ended = subprocess.run(
        [REPOSITORY / "tests/support/two_nodes.sh", "sh", "-c", both, model, tmp_path / "run"],
        cwd=REPOSITORY,
        env=os.environ | path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "networks of the ranks: 2" in ended.stdout
    assert "Resuming from step 2" in ended.stdout
    run = burnish.Run(tmp_path / "run")
    assert (run.status, len(run.metrics())) == ("finished", 5)
    audit(run, 3)
