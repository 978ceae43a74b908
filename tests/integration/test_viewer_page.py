"""The page, in Chromium."""

import json
import os
import re

import pytest
import torch
from playwright.sync_api import expect

from burnish.cli.main import main
from burnish.diffusion.tasks import write_clip
from burnish.store.episodes import encode_groups
from burnish.viewer import episodes, server
from tests.support.runs import PATIENCE
from tests.support.viewed import MARKUP, chromium, figures, groups_of, serving, writing, written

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


@pytest.fixture(params=["served", "report"])
def address(request, run, tmp_path):
    if request.param == "report":
        assert main(["view", str(run), "--html", str(tmp_path / "report.html")]) == 0
        yield (tmp_path / "report.html").as_uri()
    else:
        with serving(run) as url:
            yield url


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
        expect(page.locator(".verdict h1")).to_have_text(["Learning"] * 2)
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
    stays_text("error ")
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
            ("", "Faults are looked for from step 5"),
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
    page.goto(f"{(tmp_path / 'both.html').as_uri()}#page=episode&run=1&id=eval-000001:0")
    expect(page.locator(".card h3")).to_have_text(["rewards", "actions", "observations"])
    expect(page.locator(".curve")).to_have_count(4)
