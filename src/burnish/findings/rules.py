"""Each rule gives a title, the evidence and the advice, or nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.core.figures import MOST_DRIFT, TRAINED_ON, merit
from burnish.core.records import Metrics
from burnish.findings.trend import Trend

Words = tuple[str, str, str] | None
MOSTLY = 0.85  # of a step's time
BRIEF_SECONDS = 0.25  # a step that nobody waits for
MOST_STALE_DRIFT = 0.3  # where the sampler's weights are older, or rounded to fp8


@dataclass(frozen=True)
class Finding:
    name: str
    title: str
    evidence: str
    advice: str
    step: int


def find(metrics: Sequence[Metrics], evals: Sequence[Metrics], settings: Mapping[str, Any]) -> list[Finding]:
    """What holds at the last step. `settings` are nested, as in a run's config.toml."""
    run = Trend(metrics, evals, settings)
    rules = RULES if settings.get("kind", "language") == "language" else [overfitting]
    found = ((rule.__name__, rule(run)) for rule in rules if run.late)
    return [Finding(name, *words, int(metrics[-1]["step"])) for name, words in found if words]


def no_signal(run: Trend) -> Words:
    compares = run.setting("advantage.mean") == "group" or run.setting("advantage.estimator") == "rloo"
    if not (compares and run.setting("loss.adv_tau") and run("constant_groups") >= 0.9):
        return None
    return (
        "Most groups give no signal",
        f"In {run('constant_groups'):.0%} of the groups {run.lately}, every episode got the same reward "
        f"(the mean is {run('reward'):.3g}).",
        "Read some episodes. If they are good, give the model harder tasks, or stop. If not, it has found a cheap "
        "reply that the reward overrates, such as an empty one."
        if run.moved("reward") > 0
        else "Use tasks that the model solves only some of the time, give partial credit, or raise rollout.group_size. "
        "`burnish train --dry-run` shows what the reward makes of real replies.",
    )


def cut_off(run: Trend) -> Words:
    """A model that rambles at first is soon taught not to, if its reward depends on that."""
    if not (run.early and run("truncated") >= 0.5 and run.moved("truncated") >= 0 and run.moved("reward") <= 0):
        return None
    return (
        "Replies are cut off",
        f"{run('truncated'):.0%} of the episodes {run.lately} met a limit; at first, {run.at_first('truncated'):.0%}.",
        "Raise rollout.max_tokens, or the limit on an episode. If replies go on after the answer, set rollout.stop or "
        "advantage.overlong_buffer."
        if run("sampled_tokens") > 0
        else "Raise rollout.max_episode_tokens: a reply that is cut does not teach the model to stop.",
    )


def entropy_collapse(run: Trend) -> Words:
    if not (run("entropy") < min(0.05, 0.1 * run.at_first("entropy")) and run("constant_groups") >= 0.9):
        return None
    return (
        "Entropy is collapsing",
        f"It fell from {run.at_first('entropy'):.2f} to {run('entropy'):.3f} nats a token, and the episodes of "
        f"{run('constant_groups'):.0%} of the groups now score alike.",
        "Unless the tasks are solved, lower optim.lr, raise loss.eps_high as dapo does, or set loss.entropy_coef or "
        "loss.kl.coef, and start from an earlier checkpoint.",
    )


def overfitting(run: Trend) -> Words:
    name, sign = ("reward", 1) if run.evals and "reward" in run.evals[-1] else ("loss", -1)
    evals = [row for row in run.evals if {name, "low", "high"} <= row.keys() and TRAINED_ON not in row]
    if not evals or run.moved(name) != sign:
        return None
    best, last = max(evals, key=merit), evals[-1]
    if last["low"] <= best[name] <= last["high"] or best["low"] <= last[name] <= best["high"]:
        return None
    return (
        "Training improves while evaluation gets worse",
        f"The training {name} went from {run.at_first(name):.3g} to {run(name):.3g}, but the held-out one from "
        f"{best[name]:.3g} at step {best['step']} to {last[name]:.3g} at step {last['step']}, beyond its interval.",
        "Read some episodes that scored well: the model may be exploiting the reward, or memorising the tasks. "
        "Add tasks or stop earlier; burnish export --best gives the best by evaluation.",
    )


def length_runaway(run: Trend) -> Words:
    def length(row: Metrics) -> float:
        return row["sampled_tokens"] / row["episodes"]

    if not run(length) >= max(2 * run.at_first(length), run.at_first(length) + 8):
        return None
    if run.moved("reward") > 0 and run("truncated") < 0.5:  # longer, and the better for it
        return None
    return (
        "Length is running away",
        f"An episode grew from {run.at_first(length):.0f} to {run(length):.0f} tokens, while the reward went from "
        f"{run.at_first('reward'):.3g} to {run('reward'):.3g}. {run('truncated'):.0%} now meet a limit.",
        "Check that the reward does not pay for length, and set advantage.overlong_buffer. Set loss.aggregation to "
        "token_mean or constant, since sequence_mean spares long wrong replies.",
    )


def drift(run: Trend) -> Words:
    stale, rounded = run("lag") > 0, run.setting("sampler.fp8") not in (None, "off")
    most = MOST_STALE_DRIFT if stale or rounded else MOST_DRIFT.get(run.setting("precision"), MOST_STALE_DRIFT)
    if not run("drift") > most:
        return None
    cause = "Lower rollout.max_lag or optim.lr" if stale else "Turn sampler.fp8 off" if rounded else ""
    return (
        "The sampler and the learner disagree",
        f"Their log-probabilities differed by {run('drift'):.2g} a token {run.lately}; up to {most:g} is usual here.",
        f"{cause or 'Set precision to fp32, and try an engine with `burnish check-engine`'}. "
        "loss.correction.mode = truncate limits the harm.",
    )


def over_masking(run: Trend) -> Words:
    shares: dict[str, float] = {"clipping": run("clipped") if run("clipped") > 0 else 0}
    for name, share in run.totals("masked/").items():
        mask = f"the {name.partition('/')[0]} mask"
        shares[mask] = shares.get(mask, 0) + share
    worst = max(shares, key=shares.__getitem__)
    if shares[worst] < 0.25:
        return None
    return (
        "A trust region drops too much",
        f"{shares[worst]:.0%} of the tokens {run.lately} lost their gradient to {worst}.",
        "The policy moves far from its samples. Lower optim.lr, optim.epochs or rollout.max_lag, or widen the bounds.",
    )


def failing_grader(run: Trend) -> Words:
    if not (run("episodes") > 0 and run("failed") / run("episodes") > 0.05):
        return None
    causes = run.totals("failed/")
    return (
        "Episodes cannot be scored",
        f"{run('failed') / run('episodes'):.0%} of the episodes {run.lately} failed and were left out, most by "
        f"{max(causes, key=causes.__getitem__, default='an unknown cause')}.",
        "Mend the reward or the environment; each failed episode holds its error. If a bad reply is the cause, return "
        "a low score, or the model escapes it.",
    )


def waiting(run: Trend) -> Words:
    if not (run("seconds") > BRIEF_SECONDS and run("sampled_tokens") > 0):
        return None
    share, lags = run("seconds/sampling") / run("seconds"), bool(run.setting("rollout.max_lag"))
    evidence = f"Waiting for episodes took {share:.0%} of a step's {run('seconds'):.3g} s {run.lately}."
    if share >= MOSTLY:
        first = "Raise rollout.max_lag" if lags else "Set rollout.max_lag, so that episodes go on during training"
        advice = f"{first}. For slow rewards or tools, add rollout.spares or cluster.env_workers; else add samplers."
        return "The learner mostly waits", evidence, advice
    if share <= 1 - MOSTLY and (run.setting("cluster.samplers") or run.setting("sampler.url")):
        advice = 'Move devices from cluster.samplers to cluster.learners, or set cluster.placement to "together".'
        return (
            None if run.setting("cluster.placement") == "together" else ("The samplers mostly wait", evidence, advice)
        )
    return None


RULES: list[Callable[[Trend], Words]] = [failing_grader, no_signal, cut_off, entropy_collapse, overfitting]
RULES += [length_runaway, drift, over_masking, waiting]
