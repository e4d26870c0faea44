"""The dashboard in Chromium. To run it: pip install playwright, and have `chromium` on PATH."""

import json
import os
import re
import shutil
import subprocess

import pytest

from support.daemon import TINY_JOB, changed
from support.tasks import task_job

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")

HOSTILE = "<img src=x onerror=alert(1)>"
LOGGING = """
    def loss(net, batch):
        error = net(batch[0]) - batch[1]
        muond.log(bias=error.mean(), valueOf=1, constructor=2)
        return error.square().mean()
"""
expect = playwright.expect


@pytest.fixture
def page():
    """Fails the test on a script's error, a dialog, or a request to anything but this host."""
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0
        )
        page, troubles = browser.new_page(viewport={"width": 1400, "height": 900}), []
        page.on("dialog", troubles.append)
        page.on("pageerror", troubles.append)
        page.on("request", lambda own: "//127.0.0.1:" in own.url or troubles.append(own))
        expect.set_options(timeout=60_000)
        yield page
        assert not troubles and page.locator("img").count() == 0


def look(page, name):
    """Leaves a picture in $MUOND_TEST_PICTURES, for a person to look at."""
    expect(page.locator("#trouble")).to_be_hidden()
    assert "NaN" not in page.locator("main").inner_html()
    if folder := os.environ.get("MUOND_TEST_PICTURES"):
        page.screenshot(path=f"{folder}/{name}.png")


def test_charts_advance_runs_compare_and_names_stay_text(own_muond, page):
    finished = own_muond.train(changed(TINY_JOB, {"training.optimizer": "adamw"}))
    live = own_muond.submit(
        changed(TINY_JOB, {"name": HOSTILE, "training.steps": 10**7, "training.stats_every": 10})
    )
    own_muond.training(live, past_step=10)
    page.set_viewport_size({"width": 400, "height": 800})

    page.goto(own_muond.json("status")["dashboard_url"])
    page.get_by_role("link", name=HOSTILE).click()
    expect(page.locator("h1")).to_have_text(HOSTILE)
    assert "token" not in page.url
    curve = page.locator("[data-chart=loss] path").first
    expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
    expect(page.locator("[data-chart=rates] .legend")).to_contain_text("lr_adamw")
    page.locator("[data-chart=loss]").get_by_text("log scale").click()
    page.reload()
    expect(page.locator("[data-chart=loss]")).to_contain_text("linear scale")

    for tab, text in [
        ("Parameters", "layers.1.mlp.up_proj"),
        ("Routes and shards", "hidden weight"),
        ("Checkpoints and log", "training from step 0"),
        ("Job", HOSTILE),
    ]:
        page.get_by_role("link", name=tab).click()
        expect(page.locator(".card").last).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.get_by_role("link", name="muond").click()
    for run_id in (live, finished["id"]):
        page.get_by_label(f"compare {run_id}").click()
    page.get_by_role("link", name="Compare 2 runs").click()
    expect(page.locator("[data-chart=loss] path")).to_have_count(2)
    expect(page.locator("table")).to_contain_text("training.optimizer")


def copy_run(daemon, run, count):
    """As runs of their own, with other names, labels and losses."""
    daemon.ctl("shutdown")
    for number in range(count):
        folder = daemon.home / f"runs/{number:012x}"
        shutil.copytree(run["run_dir"], folder, ignore=shutil.ignore_patterns("checkpoints"))
        record = json.loads((folder / "record.json").read_text())
        labels = {"team": ["speech", "vision", HOSTILE][number % 3]}
        record["run"] |= {"name": f"copy-{number}", "labels": labels, "val_loss": 1 + number / 100}
        record["run"]["sweep"] = None
        (folder / "record.json").write_text(json.dumps(record))
    subprocess.run(["muond", "--recover"], env=daemon.env, check=True, capture_output=True)


def test_each_view_among_200_runs(own_muond, page):
    daemon = own_muond
    job = daemon.write(changed(TINY_JOB, {"name": "tiny", "training.steps": 40}))
    grid = ["--grid=training.muon.lr=0.001,0.02", "--grid=training.muon.nesterov=true,false"]
    sweep = daemon.json("sweep", job, *grid, "--set=checkpoint.every=20")
    parent = daemon.json("inspect", sweep["ranking"][0]["runs"][0])
    fork = daemon.json("fork", parent["id"], "--step=20", "--set=training.steps=60", "--wait")
    task = daemon.train(task_job(daemon.folder, LOGGING, {"training.ema.decay": 0.5}))
    copy_run(daemon, parent, 194)
    url, rows = daemon.json("status")["dashboard_url"], page.locator("tr:has(input)")

    page.goto(url)
    expect(rows).to_have_count(200)
    page.get_by_role("link", name="val_loss").click()
    page.get_by_label("Search").press_sequentially("COPY vision", delay=30)
    expect(rows).to_have_count(65)
    expect(rows.first.get_by_role("link").first).to_have_text("copy-1")
    page.get_by_role("link", name="val_loss").click()
    expect(rows.first.get_by_role("link").first).to_have_text("copy-193")
    page.get_by_label("Search").fill("")
    expect(rows).to_have_count(200)
    look(page, "list")

    page.get_by_role("link", name=f"sweep {sweep['sweep']}").first.click()
    for key in ("lr", "nesterov"):
        expect(page.locator(f"[data-chart='training.muon.{key}'] circle")).to_have_count(4)
    by_rate = page.locator("[data-chart='training.muon.lr']")
    expect(by_rate.locator(".curve")).to_have_count(2)
    expect(by_rate.locator(".legend .series-1")).to_have_text("● training.muon.nesterov=true")
    expect(page.locator(".warning")).to_contain_text("upper edge")
    look(page, "sweep")
    page.get_by_role("link", name="Compare the best 4").click()
    expect(page.locator("[data-chart=loss] path")).to_have_count(4)
    look(page, "compare")

    page.goto(f"{url}#/run/{fork['id']}")
    chart = page.locator("[data-chart=loss]")
    page.get_by_role("link", name="Tokens", exact=True).click()
    expect(chart.locator(".legend")).to_contain_text(f"{60 * 8 * 16} tokens")
    trunk, branch = (
        re.split("[ML]", chart.locator(f"{own} path").get_attribute("d"))[1:]
        for own in (".trunk", ".series-0")
    )
    assert (len(trunk), len(branch)) == (40, 41) and branch[0] == trunk[19]
    page.get_by_role("link", name="Medium").click()
    expect(chart.locator("path.raw")).to_have_count(1)
    losses = [row["loss"] for row in daemon.metrics(parent)[:20] + daemon.metrics(fork)]
    weights = [0.9**age for age in reversed(range(60))]
    mean = sum(a * b for a, b in zip(losses, weights, strict=True)) / sum(weights)
    expect(chart.locator(".legend .series-0")).to_have_text(f"● loss: {mean:.4g}")
    page.get_by_role("link", name="Training time").click()
    expect(chart.locator(".legend")).to_contain_text("seconds")
    look(page, "fork")

    page.goto(f"{url}#/run/{task['id']}")
    expect(page.locator("[data-chart=scalar-bias] .legend")).to_contain_text("val_bias:")
    expect(page.locator("[data-chart=scalar-bias] .legend")).to_contain_text("val_bias_ema")
    expect(page.locator("[data-chart=scalar-bias_ema]")).to_have_count(0)
    expect(page.locator("[data-chart=scalar-valueOf] .legend")).to_contain_text("val_valueOf")
    expect(page.locator("[data-chart=speed]")).to_contain_text("Samples per second")
    look(page, "task")


def test_a_click_on_the_loss_shows_that_steps_samples_as_text(muond, page, tmp_path):
    (tmp_path / "markup.txt").write_text(HOSTILE * 200)
    keys = {
        "data": {"train": str(tmp_path / "markup.txt"), "sequence_length": 64},
        "training.samples": {"prompts": HOSTILE, "max_tokens": 3}, "training.muon.lr": 2,
    }  # fmt: skip
    run = muond.train(changed(TINY_JOB, keys))
    page.goto(f"{muond.json('status')['dashboard_url']}#/run/{run['id']}?axis=tokens")
    dot = page.locator("[data-chart=loss] circle").nth(6)
    dot.click(force=True)
    expect(page.locator(".card").last).to_contain_text("Step 7, with the loss")
    expect(page.locator(".passage pre").first).to_contain_text(HOSTILE)
    expect(page.locator(".card").first).to_contain_text("training.muon.lr (2) is far too high")
    look(page, "explain")
    page.get_by_role("link", name="Samples").click()
    expect(page.locator(".card").first).to_contain_text(f"Step 20{HOSTILE}")
