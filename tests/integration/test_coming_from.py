"""The ported programs of the manual give their rewards the values that they would have had at home."""

import pytest

import burnish
from burnish import BurnishError
from tests.support import REPOSITORY
from tests.support.manual import walk_through
from tests.support.scripted import Scripted


def always_42(prompt):
    if "####" in prompt:
        return "#### 42"
    return "<answer>42</answer>\n" if "<answer>" in prompt else r"It is $\boxed{42}$."


@pytest.mark.slow
def test_each_port_rewards_the_right_answer_and_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Scripted(always_42).install(monkeypatch)
    page = (REPOSITORY / "docs" / "coming-from.md").read_text()
    walk_through(page.replace('"groups": 1', '"groups": 2'))

    def rewards(run):
        episodes = burnish.Run(f"runs/from-{run}").episodes(1)
        return {(episode.task_id, *episode.rewards.items()) for episode in episodes}

    assert rewards("trl") == rewards("verl") == {(0, ("reward", 1)), (1, ("reward", 0))}
    assert rewards("unsloth") == {(0, ("tagged", 0.5), ("right", 2)), (1, ("tagged", 0.5), ("right", 0))}
    assert burnish.Run("runs/from-verl").evals()[-1]["reward"] == 1


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("total_epochs", "Did you mean epochs?"),
        ("save_steps", "Did you mean checkpoint.every?"),
        ("eval_steps", "Did you mean eval.every?"),
        ("adv_estimator", "Did you mean advantage.estimator?"),
        ("ppo_mini_batch_size", "the number of updates in a step"),
        ("gradient_accumulation_steps", "splits it to fit the memory"),
    ],
)
def test_a_setting_that_was_copied_from_elsewhere_leads_to_its_equivalent_and_not_its_lookalike(settings, name, advice):
    with pytest.raises(BurnishError) as refusal:
        burnish.train(**settings, **{name: 4})
    assert advice in str(refusal.value)
