"""The page, in Chromium."""

import contextlib
import itertools
import json
import os
import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import burnish
from burnish.cli.main import main
from burnish.core.records import Episode, Group
from burnish.diffusion.tasks import write_clip
from burnish.store.episodes import encode_groups
from burnish.viewer import episodes, report, server
from tests.support.runs import PATIENCE, small_run, varied
from tests.support.supervised import small
from tests.support.tiny import save_tiny_model
from tests.support.viewed import MARKUP, call, chromium, figures, groups_of, said, serving, writing, written

pytestmark = pytest.mark.slow
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(1000 * PATIENCE)
        yield page


@pytest.fixture
def page(tab):
    """It must raise no error, break no rule of its policy, and ask for nothing from elsewhere."""
    errors, asked = [], []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: "ERR_CONNECTION" in message.text or errors.append(message.text),
        "request": lambda request: asked.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)
    yield tab
    tab.goto("about:blank")
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert not errors
    assert all(url.startswith((re.split("[?#]", asked[0])[0], "data:")) for url in asked)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return written(tmp_path_factory.mktemp("viewed") / "first")


def reported(*runs):
    """The address of a report of some runs."""
    file = runs[0].parent / "report.html"
    assert main(["view", *map(str, runs), "--html", str(file)]) == 0
    return file.as_uri()


@pytest.fixture(params=["served", "report"])
def show(request):
    """Gives the address of some runs, on a server and again in a report."""
    with contextlib.ExitStack() as stack:
        yield reported if request.param == "report" else lambda *runs: stack.enter_context(serving(*runs))


@pytest.fixture
def address(show, run):
    return show(run)


@pytest.fixture
def phone(tab):
    size = {"width": 380, "height": 700}
    with tab.context.browser.new_context(viewport=size, has_touch=True, is_mobile=True) as context:
        context.set_default_timeout(1000 * PATIENCE)
        yield context.new_page()


def replies(page):
    return page.locator("tbody td.gist:last-child")


def painted(page, colouring):
    page.get_by_role("button", name=colouring).click()
    read = "all => all.map(t => ['--colour', '--strength'].map(name => t.style.getPropertyValue(name)))"
    return [(colour[6:-1], float(strength)) for colour, strength in page.locator(".token").evaluate_all(read)]


def test_runs_are_overlaid_with_their_verdicts_findings_differences_and_times(page, run, tmp_path):
    other = written(
        tmp_path / "second", changed={"failed": 4, "failed/grader": 4, "loss": float("nan")}, optim={"lr": 0.5}
    )
    with serving(run, other) as url:
        page.goto(url)
        expect(page.locator(".verdict h1")).to_have_text(["Learning", "Better scores, but episodes cannot be scored"])
        expect(page.locator(".verdict").first).to_contain_text("No known fault")
        expect(page.locator(".verdict").last).to_contain_text("50% of the episodes")
        expect(page.locator(".differences tbody :is(th, td)")).to_have_text(["optim.lr", "0.00001", "0.5"])
        expect(page.locator(".phases .key").first.locator("span")).to_have_text(["sampling 75%", "learning 25%"])
        expect(page.locator(".metric .alarm")).to_have_text("Not a finite number at 10 steps, first step 1")
        reward = page.locator(".lead .metric svg")
        expect(reward.locator(".curve")).to_have_count(2)
        expect(reward.locator(".interval")).to_have_count(2)
        reward.hover(position={"x": reward.bounding_box()["width"] - 18, "y": 100})
        expect(page.locator("#tip")).to_contain_text("Step 10first, training 2.5first, evaluation 0.7 (0.6 to 0.8)")
        reward.click(position={"x": reward.bounding_box()["width"] / 2 + 19, "y": 100})
        expect(page.locator("td.step")).to_have_text(["5"] * 8)


def test_episodes_are_searched_filtered_sorted_and_followed(page, address):
    page.goto(f"{address}#page=episodes")
    expect(page.locator(".summary")).to_have_text("80 episodes, mean reward 2.05")
    page.get_by_role("button", name="Next").click()
    expect(replies(page)).to_have_count(30)
    page.get_by_role("searchbox").fill("CAFÉ")
    page.get_by_label("Outcome").select_option("truncated")
    page.get_by_label("To step").fill("6")
    page.get_by_label("Least reward").fill("3.25")
    expect(replies(page)).to_have_text(["s6 m3!!!", "s5 m3!!!", "s3 m3!!!"])
    for first in ("descending", "ascending"):
        page.get_by_role("button", name="Reward").click()
        expect(page.locator("th.reward")).to_have_attribute("aria-sort", first)
    page.reload()
    expect(replies(page)).to_have_text(["s3 m3!!!", "s5 m3!!!", "s6 m3!!!"])

    replies(page).first.click()
    expect(page.locator(".sampled")).to_have_text("s3 m3!!!")
    assert [strength for _, strength in painted(page, "probability")[:3]] == [0, 0.865, 0]  # 1 - exp(-2)
    assert [strength for _, strength in painted(page, "drift")[:2]] == [0.75, 0]  # 0.1, between 1e-4 and 1
    assert [colour for colour, _ in painted(page, "mask")[:4]] == ["good", "good", "bad", "good"]
    page.locator(".token").nth(1).hover()
    expect(page.locator("#tip")).to_contain_text("probability 0.135advantage +1.5")

    page.get_by_role("link", name="Its group of 4").click()
    expect(page.locator(".member .sampled")).to_have_text(["s3 m3!!!", "s3 m2!!", "s3 m1!", "s3 m0"])
    assert list(dict.fromkeys(painted(page, "advantage"))) == [("cool", 1), ("cool", 0.333), ("bad", 0.333), ("bad", 1)]
    page.get_by_role("link", name="Its task across steps").click()
    expect(page.locator(".member .text")).to_have_text([f"s{step} m3!!!" for step in (2, 3, 5, 6, 8, 9)])


def test_markup_stays_text_and_an_episode_shows_all_its_parts(page, address):
    def stays_text(*texts):
        for text in texts:
            expect(page.locator("main")).to_contain_text(text + MARKUP)
        assert page.evaluate("[window.ran, document.querySelector('#made, img[onerror]')]") == [None, None]
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(address)
    stays_text("log/")
    page.get_by_role("link", name="Settings").click()
    stays_text("model")
    page.goto(f"{address}#page=episodes&set=eval")
    stays_text("prompt ", "reply ", "failed: ")
    page.locator("td.step a").first.click()
    stays_text("prompt ", "result ", "reply ", "thought ", "reward/", "log/")
    expect(page.locator(".tool-call")).to_have_text(MARKUP + '({"query":"looked up"})')
    expect(page.locator(".branch .text")).to_have_text("another way")
    expect(page.locator(".call .role").last).to_contain_text("forks from reply 1 after 11 tokens (edit)")
    expect(page.locator(".call .context").first).to_have_text("seethis")
    expect(page.locator("main")).to_contain_text(str(2**60 + 1))
    expect(page.get_by_role("button", name="drift")).to_be_disabled()
    for picture in (page.locator(".message img"), page.locator(".context img")):
        picture.scroll_into_view_if_needed()
        expect(picture).to_have_js_property("naturalWidth", 24)
    page.get_by_role("link", name="Its group of 2").click()
    stays_text("error ", "traceback ")
    page.set_viewport_size({"width": 1280, "height": 720})
    parse = "() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; } }"
    with page.context.browser.new_page() as unwatched:  # the refusal is logged as an error
        unwatched.goto(address)
        assert unwatched.evaluate(parse) == "TypeError"


def test_a_half_written_run_opens_and_is_followed_as_it_goes_on(page, tmp_path):
    page.clock.install()
    with writing(tmp_path / "run", steps=2) as writer:
        whole = writer.folder.metrics_file.read_bytes()
        writer.folder.metrics_file.write_bytes(whole + b'{"step":3,"rew')
        writer.folder.episodes_file(3).with_suffix(".jsonl.burnish.partial").write_text('{"task":')
        with serving(tmp_path / "run") as url:
            page.goto(f"{url}#page=episodes")
            expect(page.locator(".chip")).to_contain_text("step 2 of 20running")
            expect(replies(page)).to_have_count(16)
            page.get_by_role("searchbox").fill("m1")
            writer.rewind(1)
            for step in (2, 3):
                writer.log(figures(step), encode_groups(groups_of(10 * step)))
            page.clock.fast_forward(60_000)
            expect(replies(page)).to_have_text([f"s{step} m1!" for step in (30, 30, 20, 20, 1, 1)])
            expect(page.locator(".chip")).to_contain_text("step 3 of 20")
            expect(page.get_by_role("searchbox")).to_be_focused()
        page.clock.fast_forward(60_000)
        expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_a_run_that_has_logged_nothing_opens(page, tmp_path):
    with writing(tmp_path / "run", steps=0) as writer, serving(tmp_path / "run") as url:
        writer.rewind(0)
        for route, text in (
            ("", "Too early to tell"),
            ("", "too early for most findings, which are looked for from step 5"),
            ("episodes", "No episode matches"),
            ("group", "no such episode"),
        ):
            page.goto(f"{url}#page={route}")
            expect(page.locator("main")).to_contain_text(text)


def test_100_000_episodes_open_without_being_read(page, tmp_path, monkeypatch):
    with writing(tmp_path / "run", steps=1) as writer:
        writer.folder.episodes_file(1).write_bytes(25 * writer.folder.episodes_file(1).read_bytes())
        for step in range(2, 501):
            os.link(writer.folder.episodes_file(1), writer.folder.episodes_file(step))
        writer.folder.metrics_file.write_text("".join(json.dumps(figures(step)) + "\n" for step in range(1, 501)))
    read, rows, held = [], episodes.rows, []
    monkeypatch.setattr(episodes, "rows", lambda folder, batch: read.append(batch) or rows(folder, batch))
    monkeypatch.setattr(server, "ANSWER_SECONDS", 0)
    with serving(tmp_path / "run") as url:
        page.goto(url)
        expect(page.locator(".lead .metric .curve")).to_have_count(1)
        assert not read
        page.route(re.compile(r"rows\?batches=step-000499"), lambda route: held.append(route))
        page.get_by_role("link", name="Episodes").click()
        expect(page.locator("td.step")).to_have_text(["500"] * 50)
        expect(page.locator(".summary")).to_contain_text("200 episodes, mean reward 1.6 so far")
        assert read == ["step-000500"]
        page.goto("about:blank")
        page.unroute_all()


def test_other_kinds_of_run_open(page, tmp_path):
    with writing(tmp_path / "video", steps=0, kind="diffusion") as writer:
        for step in (0, 5):
            write_clip(torch.zeros(3, 2, 16, 32), tmp_path / "video" / (clip := f"clips/step-{step:06}/task-0.mp4"))
            row = {"task": {"prompt": "a red ball"}, "task_id": 0, "seed": 1, "reward": step, "clip": clip}
            writer.log({"step": step, "reward": step, "low": 0, "high": 9}, [row], evaluation=True)
    with writing(tmp_path / "control", steps=0, kind="control") as writer:
        steps = {"observations": [[0, 1], [2, 3]], "actions": [0, 1], "rewards": [1.0, 1.0]}
        writer.log({"step": 1, "reward": 2}, [{"reward": 2.0, "length": 2, "outcome": "finished"} | steps], True)
    assert (
        main(["view", str(tmp_path / "video"), str(tmp_path / "control"), "--html", str(tmp_path / "both.html")]) == 0
    )
    page.goto(f"{(tmp_path / 'both.html').as_uri()}#page=task&id=eval-000005:0")
    expect(page.locator(".member h3 a")).to_have_text(["Step 0", "Step 5"])
    expect(page.locator("video").last).to_have_js_property("videoWidth", 32)
    page.goto(f"{(tmp_path / 'both.html').as_uri()}#page=episode&run=control&id=eval-000001:0")
    expect(page.locator(".card h3")).to_have_text(["rewards", "actions", "observations"])
    expect(page.locator(".curve")).to_have_count(4)


def points(curve):
    """The x and the y of each point of a drawn line, in pixels."""
    return [tuple(map(float, point.split())) for point in curve.get_attribute("d")[1:].split("L")]


def test_a_dead_run_shows_its_error_first_and_a_failed_episode_its_traceback(page, model, tmp_path):
    def reward(reply, task, token, calls=itertools.count(1)):  # noqa: B008
        if (number := next(calls)) > 36 or number in (13, 14, 15):
            raise ValueError(f"{token!r} {MARKUP}")
        return varied(reply, task)

    settings = small_run(model, reward={"name": reward, "token": "FAKE"}, steps=9, eval={})
    with pytest.raises(burnish.BurnishError):
        burnish.train(**settings, out=tmp_path / "run")
    page.goto(reported(written(tmp_path / "healthy", 1), tmp_path / "run"))
    title, message, traceback = (page.locator(".verdict.bad:first-child > :not(.whose)").nth(at) for at in range(3))
    expect(title).to_have_text("Failed after step 6")
    expect(message).to_contain_text(f"could be scored. Your function raised ValueError: '<private>' {MARKUP}")
    expect(traceback).to_contain_text("in reward")
    page.locator(".findings li", has_text="cannot be scored").get_by_role("link", name="See step 3").click()
    expect(page.locator("td.outcome")).to_have_text(["failed: ValueError"] * 3)
    page.locator("td.step a").first.click()
    expect(page.locator(".traceback")).to_contain_text(re.compile("in reward.*ValueError: '<private>'", re.DOTALL))
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize(
    ("changed", "title", "words"),
    [
        (lambda n: {"reward": 10.0 * n, "sampled_tokens": 80 * n}, "length is running away", "pay for length"),
        ({"reward": 1.0, "reward_std": 0.0, "constant_groups": 1.0}, "no learning signal", "reward is constant"),
        ({"truncated": 1.0}, "replies are cut off", "rollout.max_tokens to 32 (now 8)"),
    ],
)
def test_a_run_with_a_serious_finding_is_not_green(page, tmp_path, changed, title, words):
    page.goto(reported(written(tmp_path / "run", 8, changed, method="ppo", rollout={"max_tokens": 8})))
    expect(page.locator(".verdict.doubtful h1")).to_have_text(f"Better scores, but {title}")
    expect(page.locator(".findings .serious")).to_contain_text(words)
    expect(page.locator(".good")).to_have_count(0)


def test_a_sampled_report_holds_the_episodes_that_a_finding_links_to(page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "EPISODE_BYTES", 20_000)
    page.goto(reported(written(tmp_path / "run", 33, lambda n: {"truncated": 1.0 if n == 30 else 0.95})))
    page.get_by_role("link", name="See step 30").click()
    expect(replies(page).first).to_have_text("s30 m3!!!")


def test_a_tap_shows_the_values_of_a_curve_and_of_a_token(phone, run):
    phone.goto(reported(run))
    curve = phone.locator(".lead .metric svg")
    curve.tap(position={"x": curve.bounding_box()["width"] / 2 + 19, "y": 100})
    expect(phone.locator("#tip")).to_contain_text("Step 5training 2")
    phone.get_by_role("link", name="Open its episodes").tap()
    expect(phone.locator("td.step")).to_have_text(["5"] * 8)
    replies(phone).first.tap()
    phone.locator(".token").nth(3).tap()
    expect(phone.locator("#tip")).to_contain_text("probability 1advantage -1.5")
    expect(phone.locator("#tip")).to_be_visible()
    phone.locator(".facts").tap()
    expect(phone.locator("#tip")).to_be_hidden()


def test_a_count_is_0_where_it_is_absent_and_a_mean_is_drawn_only_where_it_is_known(page, tmp_path):
    run = written(tmp_path / "run", 20, lambda n: {"failed/CAUSE": 3, "log/CAUSE": 3.0} if n in (2, 12) else {})
    page.goto(f"{reported(run)}#filter=CAUSE")
    count, mean = (page.locator(".metric", has_text=name) for name in ("failed/CAUSE", "log/CAUSE"))
    heights = [y for _, y in points(count.locator(".curve"))]
    assert [step for step, y in enumerate(heights, 1) if y < max(heights)] == [2, 12] and len(heights) == 20
    assert mean.locator(".spots").get_attribute("d").count("M") == 2 and not mean.locator(".curve").count()


def test_a_short_run_keeps_its_rise_beside_a_long_one(page, tmp_path):
    short, long = written(tmp_path / "short", 20), written(tmp_path / "long", 1)
    (long / "metrics.jsonl").write_text("".join(json.dumps(figures(n) | {"reward": 2.0}) + "\n" for n in range(1, 601)))
    page.goto(reported(short, long))
    raw, smooth = (points(page.locator(f".lead .metric {line}").first) for line in (".raw", ".curve"))
    assert smooth[0][1] - smooth[-1][1] > 0.9 * (raw[0][1] - raw[-1][1]) > 50


def test_changed_settings_are_marked_on_the_curves(page, show, tmp_path):
    changes = [{"step": 4, "setting": "optim.lr"}, {"step": 4, "setting": "seed"}, {"step": 8, "setting": MARKUP}]
    with writing(tmp_path / "run") as writer:
        writer.note(status="finished", changes=changes)
    page.goto(show(tmp_path / "run"))
    chart = page.locator(".lead .metric svg")
    expect(chart.locator("text.change").first).to_have_text("optim.lr and 1 more")
    at = [x for x, _ in points(chart.locator(".curve"))]
    marks = [float(line.get_attribute("x1")) for line in chart.locator("line.change").all()]
    assert marks == pytest.approx([at[3], at[7]], abs=0.1)
    expect(page.locator(".metric", has_text="tokens_per_episode").locator("line.change")).to_have_count(2)
    chart.hover(position={"x": at[7], "y": 100})
    expect(page.locator("#tip")).to_contain_text(f"{MARKUP} changed at step 8")
    assert page.evaluate("window.ran") is None


def test_a_group_shows_the_prompt_that_the_model_saw(page, model, tmp_path):
    async def env(chat, task):
        await chat.ask("the real prompt")
        chat.messages[0] = said("user", "a summary")
        return varied(await chat.ask("go on"), task)

    burnish.train(**small_run(model, reward=None, env=env, steps=1, eval={}), out=tmp_path / "run")
    page.goto(f"{reported(tmp_path / 'run')}#page=group&id=step-000001:0")
    began = page.locator(".card", has_text="What all began with")
    expect(began).to_contain_text("the real prompt")
    expect(began).not_to_contain_text("a summary")


def test_an_episode_names_its_run_and_its_address_opens_that_run_in_any_order(page, tmp_path):
    runs = [written(tmp_path / name, steps) for name, steps in (("one", 1), ("two", 2), ("three", 3))]
    page.goto(f"{reported(*runs)}#page=episodes")
    page.get_by_label("Run").select_option("three")
    expect(replies(page).first).to_have_text("s3 m0")
    replies(page).first.click()
    expect(page.locator("main .whose")).to_have_text("three")
    address = page.url
    assert "run=three" in address
    for others, text in ((runs[::-1], "s3 m0"), (runs[:2], "is of the run three, but those open are one, two")):
        page.goto("about:blank")
        reported(*others)
        page.goto(address)
        expect(page.locator("main")).to_contain_text(text)


def test_a_search_finds_numbers_and_only_text_that_was_said(page, show, tmp_path):
    def group(draw, prompt, answer):
        messages = [said("user", [{"type": "text", "text": prompt}]), said("assistant", f"reply {draw}")]
        task = {"prompt": messages[:1], "answer": answer}
        return Group(draw, [Episode(task, draw, draw, messages, [call(prompt, "reply")], reward=0.0)])

    with writing(tmp_path / "run", steps=0) as writer:
        writer.log(figures(1), encode_groups([group(0, "A sum?", 4713), group(1, "A user's text?", 5)]))
    address = show(tmp_path / "run")
    for search, found in (("4713", [0]), ("user", [1]), ("assistant", []), ("text", [1]), ("reply", [0, 1])):
        page.goto(f"{address}#page=episodes&search={search}")
        expect(page.get_by_role("searchbox")).to_have_value(search)
        expect(page.locator(".summary b")).to_contain_text(f"{len(found)} episode")
        expect(replies(page)).to_have_text([f"reply {draw}" for draw in found])


def test_next_follows_the_table_and_back_keeps_the_place(page, address):
    page.goto(f"{address}#page=episodes&sort=-reward&least=1")  # 62 rows, of which the last has a reward of 1
    page.get_by_role("button", name="Next").click()
    expect(replies(page).first).to_have_text("s5 m1!")
    page.get_by_role("button", name="Previous").click()
    last = replies(page).nth(49)
    last.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    last.click()
    expect(page.locator(".pager")).to_contain_text("50 of 62")
    page.go_back()
    expect(last).to_be_in_viewport()
    assert page.evaluate("scrollY") == place > 0
    page.go_forward()
    page.get_by_role("button", name="mask").click()
    expect(page.locator(".pager")).to_contain_text("50 of 62")
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".sampled")).to_have_text("s5 m1!")
    page.reload()
    expect(page.get_by_role("button", name="mask")).to_have_attribute("aria-pressed", "true")
    page.get_by_role("link", name="Table").click()
    expect(page.locator("tr.marked .gist").last).to_have_text("s5 m1!")
    expect(page.locator(".pager")).to_contain_text("51 to 62")

    page.get_by_role("link", name="Overview").click()
    page.get_by_label("Filter metrics").fill("sampled")
    page.reload()
    expect(page.get_by_label("Filter metrics")).to_have_value("sampled")
    expect(page.locator(".metric h3", has_text="sampled_tokens")).to_have_count(1)


def test_a_narrow_screen_shows_every_runs_column_and_the_outcome(phone, tmp_path):
    runs = [written(tmp_path / name, 1, optim={"lr": lr}) for name, lr in (("one", 0.1), ("two", 0.2), ("three", 0.3))]
    address = reported(*runs)
    for route, selector, texts in (
        ("overview", ".differences td", ["0.1", "0.2", "0.3"]),
        ("settings", ".differs td", ["0.1", "0.2", "0.3"]),
        ("episodes&from=1&least=3", "td.outcome", ["truncated"] * 2),
    ):
        phone.goto(f"{address}#page={route}")
        expect(phone.locator(selector)).to_have_text(texts)
        boxes = [cell.bounding_box() for cell in phone.locator(selector).all()]
        assert all(box["x"] >= 0 and 40 < box["width"] <= 380 - box["x"] for box in boxes)


def test_demonstrations_have_a_loss_to_sort_by_and_distillation_has_no_reward(page, model, tmp_path):
    common = {"model": model, "steps": 1, "precision": "fp32"}
    rows = [{"prompt": "say", "completion": text} for text in ("one", "two three", "four five six")]
    sft = burnish.train(**common, method="sft", tasks=rows, rollout={"groups": 3}, out=tmp_path / "sft")
    common |= {"teacher": save_tiny_model(tmp_path / "teacher", seed=1), "rollout": {"groups": 1, "max_tokens": 2}}
    burnish.train(**common, method="on_policy_distill", tasks=["one"], out=tmp_path / "taught")
    address = reported(tmp_path / "sft", tmp_path / "taught")
    page.goto(f"{address}#page=episodes&run=sft")
    page.get_by_role("button", name="Loss").click()
    losses = {episode.reply: -np.mean(episode.calls[0].learnt["logp"]) for episode in sft.episodes(1)}
    expect(replies(page)).to_have_text(sorted(losses, key=losses.get, reverse=True))
    expect(page.locator("td.loss")).to_have_text([f"{loss:.3g}" for loss in sorted(losses.values(), reverse=True)])
    page.get_by_label("Run").select_option("taught")
    expect(page.locator(".summary")).to_have_text("8 episodes")
    page.locator("td.step a").first.click()
    expect(page.locator(".facts dt")).to_have_text(["mean advantage", "tokens", "outcome"])


def test_preferences_show_their_labels_margins_and_scores_and_a_branch_its_parent(page, model, tmp_path):
    for method in ("kto", "reward_model"):
        burnish.train(**small(model, method, tmp_path / method, steps=1))
    burnish.branch(tmp_path / "kto", tmp_path / "branch", steps=2)
    page.goto(address := reported(tmp_path / "branch", tmp_path / "reward_model"))
    expect(page.locator(".verdict").first).to_contain_text("a branch of the run kto, from its step 1")
    page.goto(f"{address}#page=episodes&run=branch&from=2&sort=label")
    expect(page.locator("td.label")).to_have_text(["desirable"] * 4 + ["undesirable"] * 2)
    expect(page.locator("td.margin")).to_have_text([re.compile(r"\d")] * 6)
    page.goto(f"{address}#page=episode&run=reward_model&id=step-000001:0")
    expect(page.locator("main")).to_contain_text(re.compile("margin.*score/chosen.*score/rejected"))
