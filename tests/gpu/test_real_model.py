"""SmolLM2-135M-Instruct takes a step on the tuned path. Its logits are far sharper than a random model's."""

import pytest
from huggingface_hub import constants

import burnish
from benchmarks.prompts import word_problem
from tests.support.gpu import STRICT, hashed


@pytest.mark.skipif(constants.HF_HUB_OFFLINE, reason="needs the hub")
@pytest.mark.long
def test_a_step_drifts_little(tmp_path):
    # On the strict device a token of one reply takes a second.
    rollout = {"groups": 1, "group_size": 2, "max_tokens": 5} if STRICT else {"max_tokens": 256}
    tasks = [word_problem(index) for index in range(8)]
    run = burnish.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", tasks=tasks, reward=hashed, rollout=rollout, steps=1, out=tmp_path
    )
    (row,) = run.metrics()
    assert run.config.precision == "bf16" and row["drift"] < 0.02 and row["grad_norm"] > 0
