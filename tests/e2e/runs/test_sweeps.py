"""Sweeps, and finding, comparing and stopping runs among many."""

import json
import re
import statistics

import pytest
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.hparams import metadata

from support.daemon import TINY_JOB, changed

JOB = changed(TINY_JOB, {"name": "tiny", "training.steps": 6})


def test_a_sweep_is_named_ranked_again_and_left_by_its_forks(own_muond):
    daemon = own_muond
    job = daemon.write(JOB)
    flags = ["--grid=training.muon.lr=0.002, 0.02,1e30", "--seeds=1,2", "--request-id=once"]
    found = daemon.json("sweep", job, *flags)
    best, _, worst = found["ranking"]
    runs = [daemon.json("inspect", f"tiny,muon.lr=0.02,seed={seed}") for seed in (1, 2)]
    losses = [run["val_loss"] for run in runs]
    assert best["runs"] == [run["id"] for run in runs]
    assert best["val_loss"] == pytest.approx(statistics.mean(losses))
    assert best["spread"] == pytest.approx(statistics.stdev(losses))
    assert (worst["settings"], worst["state"]) == (["training.muon.lr=1e30"], "diverged")
    assert found["notes"] == []

    fork = daemon.json("fork", best["runs"][0], "--set=training.steps=12", "--wait")
    assert fork["labels"] == {} and fork["sweep"] is None
    again = daemon.json("submit", f"{runs[0]['run_dir']}/job.json", "--set=name=again", "--wait")
    assert again["labels"] == {}
    daemon.ctl("shutdown")
    assert daemon.json("rank", found["sweep"]) == daemon.json("sweep", job, *flags) == found
    assert "diverged" in daemon.ctl("rank", found["sweep"]).stdout.splitlines()[-1]

    daemon.ctl("delete", *worst["runs"])
    (note,) = daemon.json("rank", found["sweep"])["notes"]
    assert "training.muon.lr=0.02, at the upper edge of 0.002 to 0.02" in note
    listed = daemon.json("list", "--sort=val_loss")["runs"]
    assert [run["val_loss"] for run in listed] == sorted(run["val_loss"] for run in listed)
    assert (
        daemon.json("list", "--sort=peak_lr_muon", "--reverse")["runs"][-1]["peak_lr_muon"] == 2e-3
    )

    events = EventMultiplexer().AddRunsFromDirectory(str(daemon.home / "tensorboard")).Reload()
    assert set(events.Runs()) == {f"{run['name']} {run['id']}" for run in listed}
    (content,) = events.PluginRunToTagToContent("hparams")[
        f"{runs[1]['name']} {runs[1]['id']}"
    ].values()
    given = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (given["training.muon.lr"].number_value, given["training.seed"].number_value) == (
        0.02,
        2,
    )


def test_a_sweep_is_queued_whole_or_not_at_all(own_muond):
    own_muond.configure({"hosts": [{"name": "localhost", "cpus": 1, "gpus": 0}], "max_queued": 2})
    job = own_muond.write(JOB)
    for flags, status, cause in [
        (["--grid=data.train=text.txt,missing.txt"], 2, "there is no file"),
        (["--grid=training.muon.lr=0.1,fast"], 2, "the sweep: training.muon.lr: "),
        (["--seeds=1,2,3"], 1, "so none was queued"),
        (["--range=training.muon.lr=0.2..0.1", "--draws=2"], 2, "the lower number first"),
        (["--log-range=training.muon.lr=0..1", "--draws=2"], 2, "above 0"),
        (["--range=training.muon.lr=0..1"], 2, "a range needs --draws N"),
        (["--seeds=1", "--draws=2"], 2, "--draws goes with --range"),
        (["--range=training.muon.lr=0..1", "--draws=1001"], 2, "at most 1000 runs"),
        (["--grid=training.seed=1,2", "--seeds=3"], 2, "varies training.seed twice"),
    ]:
        assert cause in own_muond.ctl("sweep", job, *flags, status=status).stderr
    assert own_muond.json("list")["runs"] == list((own_muond.home / "runs").iterdir()) == []


def test_draws_cover_their_ranges_and_a_label_stops_and_deletes_them(own_muond):
    daemon = own_muond
    daemon.configure({"hosts": [{"name": "localhost", "cpus": 1, "gpus": 0}]})
    other = daemon.train(JOB)
    ranges = ["--log-range=training.muon.lr=1e-5..1e-1", "--range=training.steps=1e6..5e6"]
    found = daemon.json("sweep", daemon.write(JOB), *ranges, "--draws=4", "--no-wait")
    label = f"--label=sweep={found['sweep']}"
    runs = daemon.json("list", label)["runs"]
    assert sorted(f"{run['peak_lr_muon']:e}"[-3:] for run in runs) == ["-02", "-03", "-04", "-05"]
    assert sorted(run["steps"] // 10**6 for run in runs) == [1, 2, 3, 4]

    assert "none was deleted" in daemon.ctl("delete", label, status=1).stderr
    assert "no run nothing" in daemon.ctl("cancel", runs[0]["id"], "nothing", status=1).stderr
    assert [run["state"] for run in daemon.json("pause", label)["runs"]] == ["paused"] * 4
    two = [run["id"] for run in runs[:2]]
    assert daemon.ctl("cancel", *two).stdout == "".join(f"{own} cancelled\n" for own in two)
    assert len(daemon.ctl("delete", label).stdout.split()) == 4
    assert [run["id"] for run in daemon.json("list")["runs"]] == [other["id"]]

    daemon.train(JOB)
    assert "several runs go by tiny" in daemon.ctl("delete", "tiny", status=2).stderr


def test_a_sweep_may_turn_the_model_into_one_that_runs_in_python(muond):
    model = {"type": "transformers", "config": {"model_type": "gpt2", "n_layer": 1, "n_embd": 12}}
    job = muond.write(changed(JOB, {"model": None}))
    found = muond.json("sweep", job, f"--grid=model={json.dumps(model)}", "--no-wait")
    (run,) = found["ranking"][0]["runs"]
    assert muond.json("cancel", run)["job"]["model"]["python"]


def test_a_run_whose_loss_grew_says_that_it_diverged(muond):
    found = muond.json("sweep", muond.write(JOB), "--grid=training.adamw.lr=10", status=1)
    assert found["ranking"][0]["state"] == "diverged"
    assert (
        "diverged: its loss went from 5.5"
        in muond.ctl("list", f"--label=sweep={found['sweep']}").stdout
    )


def test_compare_leads_with_what_was_written(muond):
    keys = {"training.adamw": None, "training.muon": {"preset": "deepmd"}}
    one = muond.train(changed(JOB, keys))["id"]
    other = muond.train(changed(JOB, keys | {"training.muon": {"preset": "dion"}}))["id"]
    short, long = (muond.ctl("compare", one, other, *more).stdout for more in ([], ["--all"]))
    assert short.splitlines()[1].split() == ["training.muon.preset", "deepmd", "dion"]
    assert short.count("training.") == 1 and long.count("training.") > 5


def test_a_plan_folds_layers_and_puts_its_notes_first(muond):
    routes = [{"match": "*.mlp.*", "to": "adamw"}, {"match": "*.1.mlp.up*", "to": "frozen"}]
    keys = {"model.num_hidden_layers": 30, "training.adamw": None, "training.routes": routes}
    job = muond.write(changed(JOB, keys))
    text = muond.ctl("plan", job).stdout
    shadowed, undecayed, *_ = text.splitlines()
    assert shadowed.startswith('note: training.routes[1] ("*.1.mlp.up*") has no effect')
    assert undecayed.startswith("note: Muon's rate decays and AdamW's stays constant")
    assert (
        len(re.findall(r"^model\.layers\.\{0\.\.29\}\.", text, re.M)) == text.count("layers.") == 9
    )
    assert muond.ctl("plan", job, "--all").stdout.count("layers.") == 270


def test_a_decay_of_so_many_steps(muond):
    schedule = {"type": "wsd", "decay_phase_steps": 4}
    job = changed(JOB, {"training.steps": 7, "training.muon": {"lr": 0.04, "schedule": schedule}})
    run = muond.resume(muond.train(job, "--until=2"))
    rates = [row["lr_muon"] for row in muond.metrics(run)]
    assert rates == pytest.approx([0.04, 0.04, 0.04, 0.03, 0.02, 0.01, 0])
    assert "keep one" in muond.refusal(job, "--set=training.muon.schedule.decay_phase_ratio=0.5")


def test_no_name_acts_on_the_terminal(muond):
    name = "a\u009b31m\u202eb"
    run_id = muond.train(changed(JOB, {"name": name}))["id"]
    for words in (["list"], ["inspect", run_id], ["compare", run_id, run_id, "--all"]):
        assert not set(muond.ctl(*words).stdout) & {"\u009b", "\u202e"}
    printed = muond.ctl("inspect", run_id, "--json").stdout
    assert "a\\u009b31m\\u202eb" in printed and json.loads(printed)["name"] == name
