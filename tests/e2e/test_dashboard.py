"""The dashboard in Chromium. To run it: pip install playwright, and have `chromium` on PATH."""

import os
import shutil

import pytest

from support.daemon import TINY_JOB, changed

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")

HOSTILE = "<img src=x onerror=alert(1)>"


def test_charts_advance_runs_compare_and_names_stay_text(own_muond):
    finished = own_muond.train(changed(TINY_JOB, {"training.optimizer": "adamw"}))
    live = own_muond.submit(
        changed(TINY_JOB, {"name": HOSTILE, "training.steps": 10**7, "training.stats_every": 10})
    )
    own_muond.training(live, past_step=10)
    url = own_muond.json("status")["dashboard_url"]

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page(viewport={"width": 400, "height": 800})
        troubles = []
        page.on("dialog", troubles.append)
        page.on("pageerror", troubles.append)
        page.on(
            "request",
            lambda request: request.url.startswith(url.split("?")[0]) or troubles.append(request),
        )
        expect = playwright.expect
        expect.set_options(timeout=60_000)

        page.goto(url)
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
        assert not troubles and page.locator("img").count() == 0
