import csv
import io
import json
import math
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import checkpoints, reference
from support.daemon import ROOT, TINY_JOB, changed, eventually
from support.network import free_address


def fetch(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def api(daemon, path):
    return json.loads(
        fetch(daemon.json("status")["dashboard_url"].replace("/?", f"/api/{path}?"))[1]
    )


def test_http_needs_the_token_and_this_hosts_name(own_muond):
    url = own_muond.ctl("dashboard").stdout.strip()
    base, token = url.split("/?token=")
    assert fetch(url)[0] == 200
    for path in ("/", "/metrics", "/api/runs", "/api/status"):
        assert fetch(base + path)[0] == fetch(f"{base}{path}?token={token[:-1]}")[0] == 401
        assert fetch(base + path, Authorization=f"Bearer {token}")[0] == 200
        assert fetch(base + path, Authorization=f"Bearer {token}", Host="rebound.example")[0] == 403
    assert fetch(f"{base}/api/runs/../../muond.db?token={token}")[0] == 404
    own_muond.kill()
    assert own_muond.json("status")["dashboard_url"] == url
    assert token not in (own_muond.home / "muond.log").read_text()


def test_parameter_figures_match_the_exported_weights(muond, tmp_path):
    muon = {"lr": 0.02, "momentum": 0, "magma": True, "ns_precision": "fp32"}
    keys = {
        "training.muon": muon,
        "training.adamw": {"betas": [0, 0.9]},
        "training.max_grad_norm": 0,
        "training.steps": 4,
        "training.stats_every": 2,
        "checkpoint.every": 1,
        "resources.ranks": 3,
        "resources.layout": "rows",
    }
    run = muond.train(changed(TINY_JOB, keys))
    rows = [
        json.loads(line)
        for line in muond.ctl("metrics", run["id"], "--parameters").stdout.splitlines()
    ]
    assert api(muond, f"runs/{run['id']}/parameters") == rows
    for step in (3, 4):
        muond.ctl("export", run["id"], tmp_path / str(step), f"--step={step}")
    before, after = (load_file(tmp_path / str(step) / "model.safetensors") for step in (3, 4))
    gradients = checkpoints.state(run["checkpoints"][-1], "momentum")
    assert [row["step"] for row in rows] == [step for step in (1, 2, 4) for _ in after]

    for row in rows[-len(after) :]:
        name = row["name"]
        gradient, update, weight = (
            x.double().square().mean().sqrt().item()
            for x in (gradients[name], after[name] - before[name], after[name])
        )
        expected = {
            "gradient_rms": gradient,
            "update_rms": update,
            "weight_rms": weight,
            "update_ratio": update / weight,
            "effective_lr": 1e-3,
        }
        if row["route"] == "muon":
            settings = reference.with_defaults(muon, {})[0]
            values = torch.linalg.svdvals(reference.newton_schulz(gradients[name], settings))
            assert [row["min_singular_value"], row["max_singular_value"]] == pytest.approx(
                [values.min().item(), values.max().item()], abs=2e-3
            )
            # Without momentum the cosine is 1, so the score closes a tenth of its gap per step.
            damping = 0.1 + 0.9 * (1 - 0.5 * 0.9**4)
            expected |= {
                "magma_damping": damping,
                "effective_lr": 0.02 * reference.scale(settings, *after[name].shape) * damping,
            }
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5), name


def test_a_name_cannot_become_a_spreadsheets_formula(muond, tmp_path):
    tensors = {'=cmd|"x",1': torch.ones(2)}
    run = muond.train(checkpoints.record(tmp_path / "replay", tensors, [tensors]))
    (row,) = csv.DictReader(
        io.StringIO(muond.ctl("metrics", run["id"], "--parameters", "--format=csv").stdout)
    )
    assert row["name"] == '\'=cmd|"x",1'


def test_tensorboard_and_the_charts_have_each_step_once_after_a_rollback(muond):
    paused = muond.train(
        changed(
            TINY_JOB,
            {
                "checkpoint.every": 10,
                "training.steps": 1500,
                "training.batch_size": 2,
                "model.num_hidden_layers": 1,
            },
        ),
        "--until=17",
    )
    shutil.rmtree(paused["checkpoints"][-1]["path"])
    os.truncate(Path(paused["run_dir"]) / "series.bin", 300)
    run = muond.resume(paused, {"checkpoint.every": 0})
    rows = muond.metrics(run)

    events = EventAccumulator(
        f"{run['run_dir']}/tensorboard", size_guidance={"scalars": 0}
    ).Reload()
    for key in ("loss", "lr_muon", "lr_adamw", "step_ms", "val_loss"):
        expected = [
            (row["step"], torch.tensor(row[key]).item()) for row in rows if row[key] is not None
        ]
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected
    measured = [event.step for event in events.Scalars("update_ratio/model.norm.weight")]
    assert measured == [1, 2, 4, 8, 16, 32, 64, *range(100, 1500, 100), 1499, 1500]

    points = dict(api(muond, f"runs/{run['id']}/series")["grad_norm"])
    assert len(points) == 1000
    for first in range(0, 1500, 3):
        for pick in (min, max):
            row = pick(rows[first : first + 3], key=lambda row: row["grad_norm"])
            assert points[row["step"]] == pytest.approx(row["grad_norm"], rel=1e-6)


def test_a_loss_spike_and_large_logits_are_named(muond, tmp_path):
    (tmp_path / "calm.txt").write_text("a" * 8000 + "unheard of words" + "a" * 8000)
    keys = {
        "data": {"train": str(tmp_path / "calm.txt"), "sequence_length": 16},
        "training.steps": 250,
        "training.adamw": {"lr": 0.03},
        "model.num_hidden_layers": 1,
    }
    run = muond.train(changed(TINY_JOB, keys))
    worst = max(muond.metrics(run)[125:], key=lambda row: row["loss"])
    assert any(
        warning.startswith("the loss spiked") and f"step {worst['step']}," in warning
        for warning in run["warnings"]
    )
    run = muond.train(changed(TINY_JOB, {"model.initializer_range": 2, "training.steps": 1}))
    assert "largest attention logit has grown" in run["warnings"][0]


def test_a_sweep_ranks_distinct_jobs_and_compare_finds_where_they_part(muond):
    job = muond.write(changed(TINY_JOB, {"training.steps": 6}))
    grid = [
        "--grid=training.optimizer=adamw,muon",
        "--grid=training.muon.lr=0,0.02",
        "--grid=training.adamw.betas=[0.9,0.95]",
    ]
    before = muond.json("list")
    assert (
        "takes a finite number"
        in muond.ctl("sweep", job, "--grid=training.muon.lr=0.1,x", status=2).stderr
    )
    assert muond.json("list") == before

    ranking = muond.json("sweep", job, *grid, "--seeds=1,2")["ranking"]
    assert sorted(len(own["settings"]) for own in ranking) == [2, 3, 3]
    means = [
        sum(muond.json("inspect", run)["val_loss"] for run in own["runs"]) / 2 for own in ranking
    ]
    assert [own["val_loss"] for own in ranking] == pytest.approx(sorted(means))

    still, moving = (
        next(own["runs"][0] for own in ranking if f"training.muon.lr={lr}" in own["settings"])
        for lr in (0, 0.02)
    )
    compared = muond.json("compare", still, moving, still)
    del compared["settings"]["name"]
    assert compared["settings"] == {"training.muon.lr": ["0.0", "0.02", "0.0"]}
    assert [run["parts_at_step"] for run in compared["runs"]] == [None, 2, None]


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
def test_prometheus_scrapes_a_live_run_and_answers_every_shipped_query(own_muond):
    ours, theirs = free_address(), free_address()
    own_muond.configure({"http_address": ours})
    run_id = own_muond.submit(
        changed(TINY_JOB, {"training.steps": 10**7, "training.eval_every": 5, "name": 'a"b\\c\n'})
    )
    own_muond.training(run_id, past_step=5)
    config = (
        (ROOT / "deploy/prometheus.yml")
        .read_text()
        .replace("127.0.0.1:9465", ours)
        .replace("15s", "200ms")
    )
    (own_muond.home / "prometheus.yml").write_text(config)
    shutil.copy(ROOT / "deploy/alerts.yml", own_muond.home)

    def query(expression):
        try:
            status, text = fetch(
                f"http://{theirs}/api/v1/query?" + urllib.parse.urlencode({"query": expression})
            )
        except urllib.error.URLError:
            return None
        assert status in (200, 503), text
        return status == 200 and json.loads(text)["data"]["result"]

    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={theirs}"]
    with subprocess.Popen(command, cwd=own_muond.home, stderr=subprocess.DEVNULL) as server:
        try:
            (loss,) = eventually(lambda: query("muond_run_loss"))
            assert loss["metric"]["name"] == 'a"b\\c\n'
            assert any(
                math.isclose(row["loss"], float(loss["value"][1]))
                for row in own_muond.metrics({"id": run_id})
            )
            for panel in json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]:
                assert all(query(target["expr"]) for target in panel["targets"]), panel["title"]
            for rule in yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"][0][
                "rules"
            ]:
                assert isinstance(query(rule["expr"]), list)
                assert all(query(name) for name in re.findall(r"muond_\w+", rule["expr"]))
        finally:
            server.terminate()
    own_muond.ctl("cancel", run_id)
    assert (
        run_id not in fetch(own_muond.json("status")["dashboard_url"].replace("/?", "/metrics?"))[1]
    )
