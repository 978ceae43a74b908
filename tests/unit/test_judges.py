"""Judges and reward models."""

import asyncio
import email.utils
import itertools
import re
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import burnish
from burnish import rewards
from burnish.rewards.local_models import Classifier, LocalJudge
from burnish.runtime import http
from tests.support.runs import command, files
from tests.support.scripted import Scripted, ids, play
from tests.support.servers import serving
from tests.support.tiny import save_tiny_model, tiny_network, tiny_tokenizer

TASK, KEY = {"prompt": "Why?", "answer": "Because."}, "sk-made-up-for-this-test"


def saying(*texts):
    """Each in turn; a pair is a status and a body."""
    pending = itertools.cycle(texts)
    return lambda _: text if isinstance(text := next(pending), tuple) else {"choices": [{"message": {"content": text}}]}


def judged(*texts, reply="A reply", **arguments):
    with serving(saying(*texts)) as server:
        return asyncio.run(rewards.judge(reply, TASK, url=server.url, model="m", **arguments)), server.requests


@pytest.mark.parametrize(
    ("text", "scale", "expected"),
    [
        ("Yes", None, 1),
        ("No.", None, 0),
        ("Yes, it is fluent, but it is wrong.\n\n**Verdict:** no", None, 0),
        ("<think>Verdict: no</think>\nVerdict: YES.", None, 1),
        ("It is right.\n\n## Verdict: \n\nYes", None, 1),
        ("Verdict: 10", (0, 10), 1),
        ("Verdict: -2", (-4, 4), 0.25),
        ("1e-1", (0, 1), 0.1),
        ("Step 1 is good.\nScore: 7.5/10", (0, 10), 0.75),
    ],
)
def test_a_verdict_is_read_whole(text, scale, expected):
    assert judged(text, scale=scale)[0] == expected


@pytest.mark.parametrize(
    ("text", "scale"),
    [
        *((text, None) for text in ("eyes", "yes and no", "Verdict: yes\nOr not", "", None, "Verdict: 1")),
        *((text, (0, 10)) for text in ("Verdict: 11", "Verdict: 7 or 8", "Verdict: 4/5", "Verdict: nan", "yes")),
    ],
)
def test_anything_else_is_a_fault_after_bounded_attempts_and_never_a_zero(text, scale):
    with serving(saying(text)) as server, pytest.raises(burnish.BurnishError, match="in 3 attempts"):
        asyncio.run(rewards.judge("A reply", TASK, url=server.url, model="m", scale=scale))
    assert len(server.requests) == 3


def test_passing_faults_are_retried_and_lasting_ones_are_not():
    score, requests = judged((503, {}), (429, {}), "yes")
    assert (score, len(requests)) == (1, 3)
    with serving(saying((404, {}))) as server, pytest.raises(burnish.BurnishError, match="HTTP 404"):
        asyncio.run(rewards.judge("A reply", TASK, url=server.url, model="m"))
    assert len(server.requests) == 1
    with serving(lambda _: time.sleep(1)) as server, pytest.raises(burnish.BurnishError, match="did not answer"):
        asyncio.run(rewards.judge("A reply", TASK, url=server.url, model="m", timeout=0.05))


@pytest.fixture
def waits(monkeypatch):
    """The pauses between requests, which pass at once on a clock of the test's own."""
    asked, sleep = [], asyncio.sleep

    async def note(seconds):
        asked.extend([seconds] if seconds else [])
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=lambda: 1 + sum(asked), time=lambda: 1e9))
    return asked


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"Retry-After": "4.5"}, [4.5] * 5),
        (429, {"Retry-After": "90"}, [90] * 5),
        (429, {"Retry-After": "1", "retry-after-ms": "250"}, [0.25] * 5),
        (503, {"Retry-After": email.utils.formatdate(1e9 + 7, usegmt=True)}, [7] * 5),
        *((429, {"Retry-After": odd}, [0.5, 1, 2, 4, 8]) for odd in ("0", "-1", "nan", "inf", "soon")),
        (529, {}, [0.5, 1, 2, 4, 8]),
    ],
)
def test_a_rate_limit_is_waited_out_and_uses_no_attempt(waits, status, headers, expected):
    assert (judged(*[(status, {}, headers)] * 5, "yes", attempts=1)[0], waits) == (1, expected)


def test_a_rate_limit_that_lasts_is_given_up_on(waits):
    with pytest.raises(burnish.BurnishError, match="its rate limit lasts over 15 minutes"):
        judged((429, {}))
    assert 800 < sum(waits) <= 900
    waits.clear()
    for lasting in ((429, {}, {"Retry-After": "3600"}), (429, {"error": {"code": "insufficient_quota"}})):
        with pytest.raises(burnish.BurnishError, match="429"):
            judged(lasting)
    assert not waits


@pytest.mark.slow
def test_a_rate_limit_is_not_on_the_episodes_clock():
    with serving(saying((429, {}, {"Retry-After": "2.5"}), "yes")) as server:
        (episode,) = play(reward=rewards.judge(url=server.url, model="m"), rollout={"max_seconds": 1})
    assert episode.reward == 1


def test_a_verdict_may_come_in_parts():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Verdict: no"}]}
    assert judged([{"type": "text", "text": "Verdict: "}, {"type": "text", "text": "yes"}, thought])[0] == 1
    assert judged([{"type": "refusal", "refusal": "No."}], "yes")[0] == 0


def test_openais_key_goes_unasked_only_to_openai(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert "Authorization" not in judged("yes")[1][0].headers
    assert judged("yes", api_key_env="OPENAI_API_KEY")[1][0].headers["Authorization"] == f"Bearer {KEY}"
    own = ["https://api.openai.com/v1", "https://eu.api.openai.com/v1"]
    others = ["http://api.openai.com/v1", "https://api.openai.com.example/v1", "https://example.org/api.openai.com"]
    assert [url for url in own + others if rewards.judge(url=url).authorisation] == own  # No request is sent.


def test_a_reply_too_long_for_the_judge_is_the_policys_doing_and_a_task_too_long_is_not():
    refusal = 400, {"error": "This model's maximum context length is 9 tokens"}
    assert judged(refusal, "no")[0] == 0
    with pytest.raises(burnish.BurnishError, match="maximum context"):
        judged(refusal)


@pytest.mark.parametrize(
    "choice", [{"message": {"content": None}, "finish_reason": "content_filter"}, {"message": {"refusal": "No."}}]
)
def test_a_reply_that_the_judge_refuses_is_scored(choice):
    assert judged((200, {"choices": [choice]}), "yes")[0] == 0


def test_a_reply_that_the_judge_refuses_ranks_last_and_its_group_is_kept():
    def choosy(request):
        shown = re.findall(r"<response (\d) \w+>\n(.*)", request.body["messages"][0]["content"])
        if any(text == "rude" for _, text in shown) or sum(len(text) for _, text in shown) > 20:
            return 400, {"error": "too long, or against the content policy"}
        return saying("Ranking: " + ">".join(number for number, _ in sorted(shown, key=lambda pair: pair[1])))(request)

    with serving(choosy) as server:
        judge = rewards.judge(url=server.url, model="m")
        assert asyncio.run(judge(["a", "rude", "bbbbbb"], TASK)) == [1, 0, 0.5]
        assert asyncio.run(judge(["a" * 19, "b", "c"], TASK)) == [0, 1, 0.5]
    with serving(saying((413, {}))) as server, pytest.raises(burnish.BurnishError, match="413"):
        asyncio.run(rewards.judge(["a", "b"], TASK, url=server.url, model="m"))


def test_a_made_up_key_does_not_spoil_a_verdict_and_a_zero_fills_the_rubric():
    with serving(saying("Verdict: 10")) as server:
        judge = rewards.judge(url=server.url, model="m", api_key="1", scale=(0, 10), rubric="Is it {answer}?")
        assert asyncio.run(judge("A reply", TASK | {"answer": 0})) == 1
    assert "Is it 0?" in server.requests[0].body["messages"][0]["content"]


def test_the_judge_sees_the_rubric_and_no_reasoning():
    _, (request,) = judged("yes", reply="<think>hidden</think>{answer}", rubric="Is it {answer}", request={"seed": 1})
    prompt = request.body["messages"][0]["content"]
    assert (request.path, request.body["model"], request.body["seed"]) == ("/chat/completions", "m", 1)
    assert (
        "Why?" in prompt and "Rubric: Is it Because." in prompt and "\n{answer}\n" in prompt and "hidden" not in prompt
    )


def test_concurrency_is_bounded():
    lock, counts = threading.Lock(), [0]

    def slowly(request):
        for change in (1, -1):
            with lock:
                counts.append(counts[-1] + change)
            time.sleep(0.1 * (change > 0))
        return saying("yes")(request)

    with serving(slowly) as server:
        play(reward={"name": "judge", "url": server.url, "model": "m", "concurrency": 3}, rollout={"group_size": 9})
    assert (len(server.requests), max(counts)) == (9, 3)


def test_a_group_is_ranked():
    def by_length(request):
        shown = re.findall(r"<response (\d) \w+>\n(.*)", request.body["messages"][0]["content"])
        shown.sort(key=lambda pair: -len(pair[1]))
        ranking = "".join((" = " if len(a[1]) == len(b[1]) else " > ") + b[0] for a, b in itertools.pairwise(shown))
        return saying(f"Ranking: {shown[0][0]}{ranking}")(request)

    def ranked(answer):
        with serving(answer) as server:
            judge, replies = rewards.judge(url=server.url, model="m"), Scripted("bb", "a", "dddd", "a", "cc")
            return [episode.reward for episode in play(replies, group_reward=judge, rollout={"group_size": 5})]

    assert ranked(by_length) == [0.5, 0, 1, 0, 0.5]
    with pytest.raises(burnish.BurnishError, match="does not rank each of 4 responses once"):
        ranked(saying("Ranking: 1 > 2 > 2 > 3"))


def test_a_key_reaches_the_judge_and_neither_the_run_nor_a_log(settings, tmp_path, caplog, capsys, monkeypatch):
    def echoing(request):
        return (401, {"error": f"Bad {request.headers['Authorization']}"}) if next(count) % 4 == 0 else verdict(request)

    count, verdict = itertools.count(), saying("yes", "no")
    with serving(echoing) as server:
        own = {"url": server.url, "model": "m", "api_key_env": "JUDGE_KEY"}
        run = burnish.train(**settings | {"reward": rewards.judge(**own, api_key=KEY), "steps": 1})
        monkeypatch.setenv("JUDGE_KEY", KEY)
        assert command("resume", run.folder, "--steps", 2) == 0
        for wrong in (
            f"--reward.url=http://me:{KEY}@127.0.0.1",
            f"--reward.api-key-env={KEY}",
            f"--reward.apikey={KEY}",
        ):
            assert command("eval", run.folder, wrong) == 2
    assert {request.headers["Authorization"] for request in server.requests} == {f"Bearer {KEY}"}
    assert [row["failed/ServiceFailed"] for row in run.metrics()] == [2, 2]
    assert "Bad Bearer [key]" in caplog.text
    assert KEY not in caplog.text + "".join(capsys.readouterr())
    assert not any(KEY.encode() in content for content in files(run.folder).values())


def test_a_local_judge_chooses_by_the_chance_of_each_whole_verdict(tmp_path):
    folder, network = save_tiny_model(tmp_path, max_position_embeddings=1024), tiny_network()

    def chance(text):
        context = ids("<s><|user|>Rate <\x20|end|><|end|><|assistant|>")
        logp = network(torch.tensor([context + ids(text)])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        return logp[range(len(text)), ids(text)].sum().exp().item()

    chances = [chance("1") - chance("10"), chance("2"), chance("10")]
    found = LocalJudge(folder, "cpu").probs("Rate <|end|>", ["1", "2", "10"])
    assert found == pytest.approx([each / sum(chances) for each in chances], rel=1e-3)
    judge = rewards.judge(model=folder, scale=(1, 5))
    assert asyncio.run(judge("A reply", TASK)) in (0, 0.25, 0.5, 0.75, 1)
    assert asyncio.run(judge("long " * 300, TASK)) == 0
    assert sorted(asyncio.run(judge(["a", "b", "c"], TASK))) == [0, 0.5, 1]


def test_a_reward_model_gives_its_own_score(settings, tmp_path):
    network = AutoModelForSequenceClassification.from_config(tiny_network(num_labels=1).config).eval()
    network.save_pretrained(tmp_path / "scorer")
    tiny_tokenizer().save_pretrained(tmp_path / "scorer")
    scorer = rewards.reward_model(model=str(tmp_path / "scorer"))
    expected = network(torch.tensor([ids("<s><|user|>Why?<|end|><|assistant|>So.<|end|>")])).logits.item()
    assert asyncio.run(scorer("<think>hm</think>So.", TASK)) == pytest.approx(expected, abs=1e-5)
    assert burnish.train(**settings | {"reward": scorer, "steps": 1}).metrics()[0]["reward_std"] > 0
    with pytest.raises(burnish.BurnishError, match="its scores would be random"):
        asyncio.run(rewards.reward_model("So.", TASK, model=settings["model"]))


def test_a_reward_model_reads_all_of_a_reply_that_does_not_fit(tmp_path):
    config = tiny_network(num_labels=1, max_position_embeddings=64).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    classifier, read = Classifier(str(tmp_path), "cpu"), []
    classifier._network.register_forward_pre_hook(
        lambda _, __, given: read.append(tiny_tokenizer().decode(given["input_ids"][0])), with_kwargs=True
    )
    long = "".join(map(chr, range(33, 123)))
    scores = classifier.scores([{"role": "user", "content": "hi"}], long, None)
    assert all(text.startswith("<s><|user|>hi<|end|>") for text in read)
    assert all(any(long[at : at + 4] in text for text in read) for at in range(len(long)))
    scorer = rewards.reward_model(model=str(tmp_path))
    cut, whole = play(Scripted(long, "So."), reward=scorer, rollout={"group_size": 2})
    assert cut.reward == pytest.approx(min(scores))
    assert [each.logs["reward_model_overlong"] for each in (cut, whole)] == [1, 0]
    with pytest.raises(burnish.BurnishError, match="tokens long to the reward model"):
        play(reward=scorer, tasks=["q" * 60])
