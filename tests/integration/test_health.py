"""The one judge of a run's health, and the error that a dead run keeps."""

import base64
import json
import re
import tomllib
from functools import partial
from urllib.parse import quote, quote_plus

import numpy as np
import pytest

import burnish
from burnish.config.layers import merge, nest
from burnish.config.private_text import private_texts
from burnish.config.stored import to_toml
from burnish.core.plain import lookup
from burnish.kinds import validate
from burnish.language.presets import METHODS, SUPERVISED
from burnish.report.display import Display
from burnish.report.findings import find
from burnish.report.health import judge
from burnish.store.blanking import Blanker, blanking
from burnish.viewer import episodes
from burnish.viewer.overview import overview
from burnish.viewer.reading import Confined
from tests.support.runs import command, files, small_run, varied
from tests.support.supervised import ROWS, small
from tests.support.viewed import figures

KEY = 'FAKE-it\'s "é"\\9/+&\nsecond-FAKE-line'
RISING = [{"step": step, "reward": score, "low": score - 0.1, "high": score + 0.1} for step, score in ((0, 0), (8, 1))]


def steps(count, **metrics):
    """Healthy steps with these metrics changed, each to a value or by a function of the step."""
    changed = ({name: each(n) if callable(each) else each for name, each in metrics.items()} for n in range(1, 1000))
    return [figures(step) | {"truncated": 0.0} | next(changed) for step in range(1, count + 1)]


def stored(**settings):
    return tomllib.loads(to_toml(validate({"model": "m", "tasks": ["a"], "reward": "exact"} | settings)))


def health_of(run):
    return overview(Confined(run), "run")["health"]


def breaks(reply, task, key, after, calls):
    calls.append(reply)
    if len(calls) > 6 * after and (after or len(calls) % 3 == 0 or key != KEY):
        raise ValueError(f"refused {key} {key!r} {json.dumps({'key': key})!r} ?k={quote_plus(key)}")
    return varied(reply, task)


class Calls(list):
    """A Python object, so that it is no argument that a run stores."""


@pytest.mark.slow
@pytest.mark.parametrize(("after", "title"), [(2, "Failed after step 2"), (0, "Failed before its first step")])
def test_a_dead_run_keeps_its_error_with_private_text_blanked_until_it_is_resumed(model, tmp_path, after, title):
    out = tmp_path / "run"
    reward = {"name": partial(breaks, after=after, calls=Calls()), "key": KEY + "!"}
    with pytest.raises(burnish.BurnishError, match="could be scored"):
        burnish.train(**small_run(model, reward=reward, eval={}), out=out)
    health, error = health_of(out), burnish.Run(out).error
    assert (health["state"], health["title"], health["error"]) == ("bad", title, error)
    assert error["message"].startswith(f"No episode of step {after + 1} could be scored. Your function raised Value")
    assert re.match(r'Traceback.*\n  File ".*test_health.py", line \d+, in breaks\n', error["traceback"])
    assert """ValueError: refused <private> '<private>' '{"key": "<private>"}' ?k=<private>\n""" in error["traceback"]
    assert command("view", out, "--html", out / "report.html") == 0
    assert not [name for name, content in files(out).items() if b"FAKE" in content]

    run = burnish.train(**small_run(model, eval={}), out=out, resume=True)
    assert (run.status, run.error, health_of(out)["error"]) == ("finished", None, None)


def test_a_failed_episode_keeps_its_traceback_and_any_other_error_is_kept_too(model, tmp_path):
    def on_step(metrics):
        raise KeyError(KEY)

    reward = partial(breaks, key=KEY, after=0, calls=Calls())
    with pytest.raises(KeyError):
        burnish.train(**small_run(model, reward=reward, eval={}), out=tmp_path, on_step=on_step)
    run = burnish.Run(tmp_path)
    assert run.error["message"] == "KeyError: '<private>'" and "in on_step\n" in run.error["traceback"]
    failed = [episode for episode in run.episodes(1) if episode.failure]
    assert [episode.error for episode in failed] == ["Your function raised ValueError: refused <private>."] * 2
    assert all("in breaks\n" in episode.traceback for episode in failed)
    assert not [name for name, content in files(tmp_path).items() if b"FAKE" in content]


@pytest.mark.parametrize(
    "written",
    [
        *(str, repr, ascii, json.dumps, quote, quote_plus, re.escape, str.upper),
        lambda text: repr(text.encode()),
        lambda text: repr(repr(text)),
        lambda text: json.dumps(repr(text)),
        lambda text: base64.b64encode(text.encode()).decode(),
    ],
)
@pytest.mark.parametrize("text", [KEY, "a'b\"c", "pé w", "x\ty\\z"])
def test_private_text_is_blanked_however_it_is_written(text, written):
    assert re.fullmatch(r"""got b?["'\\]*<private>["'\\=]* here""", Blanker([text])(f"got {written(text)} here"))


def test_the_parts_of_private_text_are_blanked_and_nothing_else():
    blank = Blanker(["postgres://me:hunter%232@db/x", "Bearer t0k3n", "sk-0123456789abcdefghij", "en", " "])
    message = "password hunter#2, token t0k3n, key sk-0123456789ab..., language en, then the end"
    assert blank(message) == "password <private>, token <private>, key <private>..., language <private>, then the end"


def test_private_text_is_what_the_config_withholds(monkeypatch):
    monkeypatch.setenv("MY_KEY", "from a variable")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    judge = {"name": "judge", "url": "http://127.0.0.1:9/v1", "model": "public", "api_key": "key"}
    own = {"name": partial(varied, bound="bound"), "label": "public", "limit": 3, "headers": {"name": [b"bytes"]}}
    domain = {"reward": {"name": "judge", "url": "http://127.0.0.1:9/v1?k=1", "api_key_env": "MY_KEY"}}
    config = validate({"model": "m", "tasks": ["a"], "reward": [judge, own], "domains": {"one": domain, "two": {}}})
    assert private_texts(config) == {"key", "bound", "name", "bytes", "http://127.0.0.1:9/v1?k=1", "from a variable"}


def test_a_failed_run_of_an_earlier_release_is_not_called_healthy():
    health = judge(steps(12), RISING, {}, {"status": "failed"})
    assert (health.state, health.error["message"]) == ("bad", "The run did not keep its error.")


@pytest.mark.parametrize("count", [8, 20, 200])
def test_a_reward_that_pays_for_length_is_not_called_healthy_but_longer_and_better_replies_are(count):
    random = np.random.default_rng(0)
    lengths = np.minimum(5 + 15 * np.arange(count + 1) - 15, 100) * random.normal(1, 0.03, count + 1)
    gamed = judge(steps(count, reward=lambda n: lengths[n], sampled_tokens=lambda n: 8 * lengths[n]), [], stored())
    assert (gamed.state, gamed.title) == ("doubtful", "Better scores, but length is running away")
    (finding,) = gamed.findings
    assert finding.values == {"advantage.overlong_buffer": 0.2} and "aggregation" not in finding.advice

    full = steps(count, reward=lambda n: lengths[n], sampled_tokens=lambda n: 8 * lengths[n], truncated=lambda n: n > 7)
    assert not any("max_tokens" in finding.advice for finding in find(full, [], stored()))

    def noisy(first, last, noise):
        return lambda n: first + (last - first) * n / 200 + random.normal(0, noise)

    assert judge(steps(200, reward=noisy(0.1, 0.8, 0.05), sampled_tokens=noisy(80, 800, 20)), []).state == "good"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "reinforce", "reinforce_pp"])
def test_the_terminal_and_the_viewer_name_a_constant_reward_alike(method, model, tmp_path, capsys):
    settings = small_run(model, reward=lambda reply, task: 1, method=method, steps=5, eval={})
    health, printed = health_of(burnish.train(**settings, out=tmp_path).folder), capsys.readouterr().out
    finding = health["findings"][0]
    assert (health["state"], health["title"]) == ("bad", "No learning signal")
    assert "the reward is constant within every group" in finding["evidence"]
    assert printed.count("finding: {title}. {evidence} {advice}\n".format(**finding)) == 1
    assert "Verdict: No learning signal.\n" in printed


@pytest.mark.parametrize("changed", [{}, {"reward": 0.0, "constant_groups": 1.0, "reward_std": 0.0}])
def test_replies_that_are_all_cut_off_are_named_within_eight_steps(changed):
    health = judge(steps(8, truncated=1.0, **changed), RISING, stored(rollout={"max_tokens": 8}))
    assert health.state == "doubtful" and "Replies are cut off" in [finding.title for finding in health.findings]
    assert all("rollout.max_tokens to 32 (now 8)" in finding.advice for finding in health.findings)


FAULTS = {
    "no_signal": {"reward": 0.0, "constant_groups": 1.0, "reward_std": 0.0},
    "no_signal, dropped": {"trained_tokens": 0},
    "cut_off": {"truncated": 1.0},
    "entropy_collapse": {"entropy": lambda n: 1 / n**2, "constant_groups": 0.95},
    "length_runaway": {"sampled_tokens": lambda n: 80 * n},
    "drift": {"drift": 0.5},
    "drift, stale": {"drift": 0.5, "lag": 1},
    "over_masking": {"clipped": 0.5},
    "waiting": {"seconds/sampling": 3.9},
}
TUNED = {"rollout": {"max_lag": 1, "max_turns": 3}, "advantage": {"overlong_buffer": 0.2, "overlong_filter": True}}


@pytest.mark.parametrize("fault", FAULTS)
def test_advice_names_values_that_differ_from_the_runs_and_that_it_accepts(fault):
    offered = 0
    methods = [method for method in METHODS if method not in (*SUPERVISED, "on_policy_distill")]
    for given in [*({"method": method, "precision": "bf16"} for method in methods), TUNED | {"precision": "fp32"}]:
        settings = stored(**given)
        (finding,) = (each for each in find(steps(20, **FAULTS[fault]), [], settings) if fault.startswith(each.name))
        assert finding.advice
        for name, value in finding.values.items():
            assert value != lookup(settings, name) and f"{name} to " in finding.advice
            validate(merge(settings, nest(name, value), {"tasks": ["a"]})).check_for_training()
            offered += 1
    assert offered >= len(methods)


def test_only_a_serious_finding_takes_the_green_away():
    states = {fault: judge(steps(20, **FAULTS[fault]), RISING, stored(precision="fp32")).state for fault in FAULTS}
    assert states == dict.fromkeys(FAULTS, "doubtful") | {"over_masking": "good", "waiting": "good"}


def test_one_step_of_drift_is_a_fault_only_on_fresh_samples():
    rows = [{"step": 1, "drift": 1e-5, "lag": 0}, {"step": 2, "drift": 0.5, "lag": 1}, {"step": 3, "drift": 0.02}]
    assert not find(rows[:2], [], {"precision": "fp32"})
    (finding,) = find(rows, [], {"precision": "fp32"})
    assert "differed by 0.02 a token at step 3" in finding.evidence and "precision" not in finding.values


def test_a_changed_setting_is_not_taken_for_learning_or_for_a_fault():
    rescaled = steps(20, reward=lambda n: 9.0 * (n > 10) + n % 2)
    assert judge(rescaled, []).state == "good"
    assert judge(rescaled, [], {}, {"changes": [{"step": 11, "setting": "reward"}]}).title == "No clear change"
    longer = steps(20, reward=lambda n: n % 2, sampled_tokens=lambda n: 800 if n > 10 else 80)
    assert [finding.name for finding in find(longer, [], {})] == ["length_runaway"]
    assert not find(longer, [], {}, [{"step": 11, "setting": "rollout.max_tokens"}])


def test_a_run_on_rows_of_any_method_gets_advice_for_rows():
    rows = [{"step": n, "loss": 1 / n, "episodes": 8, "truncated": 1.0, "failed": 2} for n in range(1, 9)]
    failing, cut = find(rows, [], {"method": "any", "rollout": {"max_episode_tokens": 64}})
    assert "Mend the rows" in failing.advice and cut.values == {"rollout.max_episode_tokens": 256}


def test_failed_episodes_and_cut_replies_are_found_from_the_first_step(capsys):
    health = judge(steps(4, episodes=100, failed=44), RISING, stored())
    assert health.title == "Better scores, but episodes cannot be scored"
    assert health.findings[0].evidence.startswith("44% of the episodes in the last 4 steps failed")
    (cut,) = find(steps(1, truncated=1.0), [], stored())
    assert cut.evidence == "100% of the episodes in the last step met a limit."
    for count, is_early in ((4, True), (5, False)):
        Display().verdict(judge(steps(count), RISING, stored()))
        assert ("too early for most findings, which are looked for from step 5" in capsys.readouterr().out) == is_early


@pytest.mark.parametrize(("limit", "advised"), [(32, 128), (100, 256), (256, None), (1024, None)])
def test_no_limit_is_advised_beyond_the_models_context(limit, advised):
    rows = [{"step": 1, "loss": 1, "episodes": 8, "truncated": 1.0}]
    for metrics, name, fix in ((rows, "max_episode_tokens", "Split"), (steps(1, truncated=1), "max_tokens", "Shorten")):
        (cut,) = judge(metrics, [], {"rollout": {name: limit}}, {"context_length": 256}).findings
        assert cut.values == ({f"rollout.{name}": advised} if advised else {})
        assert (f"holds only 256 tokens. {fix}" in cut.advice) == (advised is None)


def test_rows_that_fill_the_context_are_to_be_split(model, tmp_path, capsys):
    given = {"tasks": [{"text": "long " * 400}], "rollout": {"groups": 1, "max_episode_tokens": 256}, "quiet": False}
    run = burnish.train(**small(model, "sft", tmp_path, steps=1, **given))
    (cut,) = health_of(run.folder)["findings"]
    assert "Split the rows" in cut["advice"] and cut["advice"] in capsys.readouterr().out and not cut["values"]


@pytest.mark.parametrize(
    ("evaluated", "changed", "wanted"),
    [
        ((0, 2, 4), "optim.lr", "Before: 0.000 (95% interval 0.000 to 9.000, 1 tasks)\nAfter:  4.000"),
        ((0, 2, 4), "reward", ".\nAfter:  4.000"),
        ((0, 3, 4), "reward", ".\nStep 3: 3.000 (95% interval 0.000 to 9.000, 1 tasks)\nAfter:  4.000"),
        ((), "reward", "Training reward: 3.000 at step 3, 4.000 after."),
    ],
)
def test_the_ending_compares_only_like_scores(evaluated, changed, wanted, tmp_path, capsys):
    evals, display = [{"step": n, "reward": n, "low": 0, "high": 9, "tasks": 1} for n in evaluated], Display()
    with display.following(steps(4, reward=lambda n: n), 4):
        display.finish(evals, tmp_path, str, [{"step": 3, "setting": changed}])
    assert wanted in capsys.readouterr().out


def test_a_branch_names_its_parent_and_compares_no_scores_of_two_rewards(model, tmp_path, capsys):
    burnish.train(**small_run(model, steps=1, quiet=True), out=tmp_path / "first")
    burnish.branch(tmp_path / "first", tmp_path / "next", steps=2, reward="tests.support.runs:letters", quiet=False)
    assert re.findall("^(Before|After):", capsys.readouterr().out, re.MULTILINE) == ["After"]
    parents = [overview(Confined(tmp_path / name), name)["parent"] for name in ("first", "next")]
    assert parents == [None, "This is a branch of the run first, from its step 1."]


def refuses(reply, task, key):
    raise ValueError(f"refused {key}")


def refuses_one_task(reply, task, key):
    return refuses(reply, task, key) if task["prompt"] == "task 0" else varied(reply, task)


def test_private_text_is_blanked_in_the_terminal_and_the_log(model, tmp_path, capsys, caplog):
    flags = ["--model", model, "--tasks", tasks := tmp_path / "tasks.jsonl", "--reward.key", "FAKE-secret"]
    flags += ["--rollout.groups", 2, "--rollout.group-size", 2, "--rollout.max-tokens", 2, "--device", "cpu"]
    tasks.write_text('{"prompt": "task 0"}\n{"prompt": "task 1"}\n')
    for words, reward, status in (
        (["train", "--out", tmp_path / "run"], "refuses", 2),
        (["train", "--dry-run"], "refuses_one_task", 0),
        (["eval"], "refuses", 2),
    ):
        assert command(*words, "--reward", f"{__name__}:{reward}", *flags) == status
        out, err = capsys.readouterr()
        assert "\nValueError: refused <private>\n" in err and "FAKE" not in out + err + caplog.text
        assert re.search(r"(error: No episode|failed \().*refused <private>", out + err)
    with burnish.Trainer(model, device="cpu") as trainer, pytest.raises(burnish.BurnishError, match="refused <priv"):
        trainer.rollout(["a"], reward=partial(refuses, key="FAKE-secret"), max_tokens=2)
    assert "FAKE" not in caplog.text


def test_the_cause_of_an_error_and_a_crash_of_the_command_are_blanked(monkeypatch, capsys):
    key = "FAKE-secret"
    with pytest.raises(burnish.BurnishError) as raised, blanking([key]):
        raise burnish.BurnishError("It failed.") from KeyError(key)
    assert raised.value.__cause__ is None and "KeyError: '<private>'" in raised.value.__notes__[0]
    monkeypatch.setattr("burnish.cli.main.train", blanking([key])(lambda: refuses("", {}, key)))
    assert command("train") == 1 and capsys.readouterr().err.endswith("ValueError: refused <private>\n")


@pytest.mark.parametrize("method", ["dpo", "kto", "orpo", "simpo", "reward_model"])
def test_each_row_of_training_on_preferences_has_its_margin(method, model, tmp_path):
    run = burnish.train(**small(model, method, tmp_path, steps=2))
    rows, metrics = episodes.rows(Confined(tmp_path), "step-000002"), run.metrics()[1]
    assert len({row["margin"] for row in rows}) == len(ROWS[method])
    assert np.mean([row["margin"] for row in rows]) == pytest.approx(metrics["margin"], abs=2e-3)
    for row in rows:
        label = {True: "desirable", False: "undesirable"}.get(ROWS[method][row["task_id"]].get("label"))
        assert row.get("label") == label
        if method == "reward_model":
            assert row["chosen_score"] - row["rejected_score"] == pytest.approx(row["margin"], abs=2e-3)
