"""Settings that change on a resume, and schedules of the learning rate."""

import json
import shutil

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

import burnish
from burnish import BurnishError, OptimSettings
from burnish.config.stored import continued
from burnish.language.config import LanguageConfig
from burnish.store.folder import RunFolder
from tests.integration.test_control_runs import small as control_run
from tests.support import supervised
from tests.support.runs import audit, command, files, outcome, saved_steps, small_run, train_until, uneven, varied
from tests.support.videos import save_pipeline, video_run

TASKS = [f"task {number}" for number in range(12)]


def plain_run(model, **changes):
    return small_run(model, **{"optim": {"lr": 1e-2}, "quiet": True} | changes)


@pytest.fixture(scope="module")
def halfway(model, tmp_path_factory):
    """A run of four steps that was interrupted after two."""
    out = tmp_path_factory.mktemp("halfway")
    train_until(2, **plain_run(model, method="dr_grpo", out=out))
    return out


@pytest.fixture
def out(halfway, tmp_path):
    return shutil.copytree(halfway, tmp_path / "run")


def resume(out, **changes):
    return burnish.train(out=out, resume=True, **changes)


def config_after(out, **changes):
    return continued(LanguageConfig, RunFolder(out), changes)


def changes_of(out):
    return json.loads((out / "run.json").read_text())["changes"]


def column(run, name):
    return [row[name] for row in run.metrics()]


def draws(run):
    """The number and the task of each draw, in order."""
    steps = column(run, "step")
    return sorted({(episode.draw, episode.task_id) for step in steps for episode in run.episodes(step)})


def test_a_changed_rate_shows_from_its_step_on_and_a_plain_resume_keeps_it(out, capsys):
    assert command("resume", out, "--optim.lr", 1e-3) == 0
    assert "optim.lr changed at step 3 from 0.01 to 0.001." in capsys.readouterr().out
    assert command("resume", out, "--steps", 5) == 0
    assert column(burnish.Run(out), "lr") == [1e-2, 1e-2, 1e-3, 1e-3, 1e-3]
    assert changes_of(out) == [{"step": 3, "setting": "optim.lr", "was": 1e-2, "now": 1e-3}]


def test_lengths_groups_and_the_loss_change_together(out):
    run = resume(out, rollout={"max_tokens": 5, "groups": 1, "group_size": 4}, loss={"kl": {"coef": 0.1}})
    assert column(run, "episodes") == [6, 6, 4, 4]
    assert [max(each.sampled_tokens for each in run.episodes(step)) for step in (2, 3)] == [3, 5]
    assert run.metrics()[2]["kl/reference"] > 1e-4  # The reference is the starting model, and not that of step 2.
    assert {"step": 3, "setting": "loss.length_constant", "was": 3, "now": 5} in changes_of(out)
    audit(run, 3)


def test_automatic_values_follow_and_given_ones_stay(out):
    assert config_after(out).loss.anchor == "start"
    assert config_after(out, rollout={"max_lag": 1}).loss.anchor == "sampler"
    assert config_after(out, rollout={"max_turns": 2}).loss.length_constant == 6
    assert config_after(out, sampler={"kind": "vllm"}).sampler.cache_tokens is None
    other = config_after(out, method="cispo")
    assert (other.loss.eps_high, other.loss.aggregation, other.advantage.scale) == (4, "token_mean", "group")
    resume(out, steps=3, loss={"length_constant": 7, "eps_high": 0.3})
    assert config_after(out, rollout={"max_tokens": 9}).loss.length_constant == 7
    assert config_after(out, method="cispo").loss.eps_high == 0.3
    assert config_after(out, loss={"objective": "sapo"}).loss.objective == "sapo"  # It does not read eps_high.
    with pytest.raises(BurnishError, match="never reads it"):
        config_after(out, loss={"objective": "sapo", "eps_high": 0.3})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"seed": 1}, "that seed's order"),
        ({"lora": {"rank": 2}}, "adapters"),
        ({"optim": {"betas": (0.9, 0.9)}}, "moments"),
        ({"method": "ppo"}, "critic"),
        ({"advantage": {"estimator": "gae"}}, "critic"),
        ({"method": "sft"}, "read the rows"),
        ({"data": {"system": "Be brief."}}, "what the tasks are"),
        ({"chat": {"template": "{{ messages }}"}}, "prompt of every task"),
        ({"vision": {"train_encoder": True}}, "which weights"),
        ({"eval": {"hold_out": 1}}, "called held out"),
        ({"eval": {"tasks": ["new", "task 1"]}}, "left out of training"),
        ({"eval": {"tasks": TASKS[:3]}}, "3 of them are trained on"),
        ({"optim": {"lr": 1e-3, "decay_steps": 2}}, "the decay is over"),
    ],
)
def test_what_would_change_the_meaning_of_the_stored_state_is_refused_with_the_reason(halfway, out, changes, reason):
    with pytest.raises(BurnishError, match=reason):
        resume(out, **changes)
    assert files(out) == files(halfway)


def test_a_rate_below_the_final_one_is_refused_and_the_advice_works(out):
    resume(out, optim={"schedule": "linear", "final_lr": 5e-3}, on_step=lambda _: True)
    with pytest.raises(BurnishError, match=r"would rise to 0\.005.*optim\.schedule to constant"):
        resume(out, optim={"lr": 1e-3})
    assert column(resume(out, optim={"lr": 1e-3, "schedule": "constant"}), "lr")[2:] == [7.5e-3, 1e-3]


def two_parts(reply, task):
    return {"one": 1.0, "varied": varied(reply, task)}


def test_a_new_weight_counts_and_a_misspelt_one_is_refused_before_an_update(out):
    parts = "tests.integration.test_steering:two_parts"
    for flags in (["--reward", parts, "--reward-weights.on", 100], []):
        assert command("resume", out, *flags) == 2
    assert saved_steps(out)[-1] == 2
    assert command("resume", out, "--reward-weights.on", "none", "--reward-weights.one", 100) == 0
    assert [reward // 100 for reward in column(burnish.Run(out), "reward")] == [0, 0, 1, 1]
    assert {"step": 3, "setting": "reward_weights", "was": {}, "now": {"one": 100}} in changes_of(out)


def by_prompt(reply, task):
    return varied(reply, task) + 10 * (task["prompt"] == "easy")


@pytest.mark.slow
def test_the_best_is_chosen_among_the_evaluations_on_the_last_tasks(model, tmp_path, capsys):
    out, reward = tmp_path / "run", "tests.integration.test_steering:by_prompt"
    run = burnish.train(**plain_run(model, steps=2, reward=reward, eval={"tasks": ["easy"], "every": 1}, out=out))
    before = files(out)
    with pytest.raises(BurnishError, match="No episode"):  # A failed extension leaves the earlier tasks.
        resume(out, steps=4, eval={"tasks": ["hard"]}, reward=lambda reply, task: None)
    assert files(out) == before
    resume(out, steps=4, eval={"tasks": ["hard", "harder"]}, checkpoint={"keep": 1})
    assert [(row["tasks"], row["reward"] >= 10) for row in run.evals()] == [(1, True)] * 3 + [(2, False)] * 2
    best = max(run.evals()[3:], key=lambda row: row["reward"])["step"]
    assert saved_steps(out) == sorted({best, 4})
    capsys.readouterr()
    assert command("export", out, tmp_path / "best", "--best") == 0
    assert capsys.readouterr().out == f"Exported step {best} to {tmp_path / 'best'}\n"
    assert resume(out, steps=5).evals()[-1]["tasks"] == 2
    assert changes_of(out) == [{"step": 3, "setting": "eval.tasks"}]
    assert resume(out, steps=6, eval={"tasks": None}).evals()[-1]["step"] == 5


@pytest.mark.parametrize(("evaluation", "since"), [({}, 3), ({"temperature": 1.0}, 0)])
def test_scores_are_unlike_only_if_the_evaluation_follows_the_changed_temperature(out, evaluation, since):
    resume(out, steps=3, rollout={"temperature": 2.0}, eval=evaluation)
    assert RunFolder(out).scored_alike_since() == since


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then", "lag"), [(3, 1, 2), (1, 4, 1), (3, 2, 0)])
def test_other_groups_lose_and_repeat_no_task_of_an_epoch_with_a_lag(model, tmp_path, first, then, lag):
    settings = plain_run(model, tasks=TASKS, reward=uneven, eval={}, epochs=1, out=tmp_path / "run")
    del settings["steps"]
    settings["rollout"] |= {"groups": first, "max_lag": 2}
    train_until(4 if first == 1 else 2, **settings)
    run = resume(tmp_path / "run", reward=uneven, rollout={"groups": then, "max_lag": lag})
    assert [number for number, _ in draws(run)] == sorted(task for _, task in draws(run)) == list(range(12))
    assert sum(column(run, "episodes")) == 12 * 3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_other_groups_take_the_same_rows_in_the_same_order_and_keep_the_epochs(model, tmp_path, method):
    out = tmp_path / "run"
    whole = burnish.train(**supervised.small(model, method, tmp_path / "whole", epochs=2))
    train_until(1, **supervised.small(model, method, out, epochs=2, rollout={"groups": 3}))
    train_until(3, out=out, resume=True, rollout={"groups": 1})
    train_until(4, out=out, resume=True)
    run = resume(out, rollout={"groups": 2})
    assert column(run, "episodes") == [3, 1, 1, 1, 2, 2, 2]
    assert column(run, "epoch") == [taken / 6 for taken in (3, 4, 5, 6, 8, 10, 12)]
    assert draws(run) == draws(whole)


@pytest.mark.slow
def test_dpo_scores_every_pair_that_other_groups_reach_with_the_starting_model(model, tmp_path):
    def scores(run):
        lines = map(json.loads, (run.folder / "reference.jsonl").read_text().splitlines())
        return torch.tensor([logp for _, logp in sorted(x for line in lines for x in zip(*pairs(line), strict=True))])

    def pairs(line):
        return line["task_ids"], line["logp"]

    whole = burnish.train(**supervised.small(model, "dpo", tmp_path / "whole"))
    burnish.train(**supervised.small(model, "dpo", tmp_path / "run", steps=1, rollout={"groups": 4}))
    run = resume(tmp_path / "run", steps=3, rollout={"groups": 1}, dpo={"beta": 0.5})
    assert draws(run) == draws(whole)
    torch.testing.assert_close(scores(run), scores(whole))


@pytest.mark.slow
def test_new_shares_hold_from_the_change_on_and_no_domain_catches_up(model, tmp_path):
    domains = {name: {"tasks": [f"{name} {task}" for task in TASKS]} for name in "ab"}
    rollout = {"groups": 4, "group_size": 2, "max_tokens": 2}
    settings = plain_run(model, tasks=None, domains=domains, eval={}, rollout=rollout, steps=2, out=tmp_path / "run")
    run = burnish.train(**settings)
    with pytest.raises(BurnishError, match="a share of 0"):
        resume(run.folder, steps=3, domains={"a": {"share": 0}})
    resume(run.folder, steps=3, domains={"a": {"share": 3}})
    assert column(resume(run.folder, steps=4), "domain/a/episodes") == [4, 4, 6, 6]
    assert len({task for _, task in draws(run)}) == 16


@pytest.mark.slow
def test_a_teacher_can_come_and_go(model, out):
    resume(out, steps=3, teacher=model, loss={"teacher_tau": 0.5})
    run = resume(out, steps=4, loss={"teacher_tau": 0})
    assert ["kl/teacher" in row for row in run.metrics()] == [False, False, True, False]
    assert run.config.teacher is None


@pytest.mark.slow
def test_the_steps_of_a_failed_extension_keep_their_own_record(out):
    resume(out, steps=2)
    with pytest.raises(ZeroDivisionError):
        resume(out, steps=5, rollout={"groups": 1}, on_step=lambda _: 1 / 0)
    assert column(resume(out, steps=4), "episodes") == [6, 6, 3, 6]
    assert [(each["step"], each["was"], each["now"]) for each in changes_of(out)] == [(3, 2, 1), (4, 1, 2)]


def test_a_control_run_changes_what_is_not_in_its_checkpoint(tmp_path):
    run = burnish.train(**control_run("ppo", tmp_path / "run", steps=2))
    with pytest.raises(BurnishError, match="the checkpoint's networks"):
        resume(run.folder, steps=4, network={"width": 8})
    resume(run.folder, steps=4, rollout={"envs": 2}, optim={"schedule": "linear"}, eval={"episodes": 2})
    assert column(run, "episodes") == [8, 8, 2, 2]
    assert column(run, "lr") == pytest.approx([0.02, 0.02, 0.01, 0.005])
    assert RunFolder(run.folder).scored_alike_since() == 3


@pytest.mark.slow
def test_a_diffusion_run_with_another_batch_repeats_no_noise_and_no_task(tmp_path):
    def videos(run):
        return [(row["task_id"], row["seed"]) for step in column(run, "step") for row in run.episodes(step)]

    settings = video_run(save_pipeline(tmp_path / "wan"), steps=2, batch=2, resume=True)
    whole = burnish.train(**settings, out=tmp_path / "whole")
    burnish.train(**settings | {"steps": 1}, out=tmp_path / "run")
    run = burnish.train(**settings | {"steps": 3, "batch": 1, "optim": {"lr": 0.5}}, out=tmp_path / "run")
    assert videos(run) == videos(whole) and column(run, "lr")[1:] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("schedule", "peer"), [("cosine", get_cosine_schedule_with_warmup), ("linear", get_linear_schedule_with_warmup)]
)
def test_after_its_warm_up_a_schedule_is_that_of_transformers(schedule, peer):
    optim = OptimSettings(lr=1, schedule=schedule, warmup_ratio=0.07).over(100)  # As floats, 0.07 * 100 is above 7.
    (theirs,) = peer(torch.optim.SGD([torch.zeros(1)], lr=1), 7, 100).lr_lambdas
    expected = [*(step / 7 for step in range(1, 8)), *map(theirs, range(7, 100)), 0, 0]
    assert [optim.rate(step) for step in range(102)] == pytest.approx(expected)


@pytest.mark.slow
def test_a_schedule_over_the_run_resumes_exactly_and_stretches_when_the_run_is_extended(model, tmp_path):
    settings = plain_run(model, steps=3, eval={}, optim={"lr": 1e-2, "schedule": "cosine", "warmup_ratio": 0.2})
    whole = burnish.train(**settings, out=tmp_path / "whole")
    train_until(2, **settings, out=(out := tmp_path / "run"))
    assert outcome(resume(out).folder) == outcome(whole.folder) and changes_of(out) == []
    assert column(resume(out, steps=4), "lr") == pytest.approx([1e-2, 1e-2, 5e-3, 2.5e-3])
    assert changes_of(out) == [{"step": 4, "setting": "optim.decay_steps", "was": 2, "now": 3}]
    assert config_after(out, optim={"warmup_steps": 2}).optim.warmup_ratio is None


def test_a_trainer_follows_such_a_schedule_only_if_it_is_told_its_steps(model):
    settings = {"method": "sft", "optim": {"lr": 1e-2, "schedule": "cosine"}, "quiet": True, "threads": 1}
    with pytest.raises(BurnishError, match="Give it `steps`"):
        burnish.Trainer(model, **settings)
    with burnish.Trainer(model, **settings, steps=3) as trainer:
        rows = supervised.ROWS["sft"][:1]
        rates = [trainer.forward_backward(rows) and trainer.optim_step()["lr"] for _ in range(3)]
    assert rates == pytest.approx([1e-2, 7.5e-3, 2.5e-3])
