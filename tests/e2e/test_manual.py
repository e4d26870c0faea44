"""The example jobs, and the commands of the README and the manual as they are written."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import yaml

from support.chats import made_up_chats, save_tokenizer, write_jsonl
from support.daemon import ROOT, TINY_JOB, changed
from support.families import random_model
from support.manual import shell_block

# test_exported.py runs those in configs/exported.
EXAMPLES = sorted(path.stem for path in ROOT.glob("configs/*.yaml") if path.stem != "finetune")


def run_in_shell(daemon, script):
    done = subprocess.run(
        ["bash", "-euc", script], cwd=daemon.folder, env=daemon.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_job_trains(muond, name):
    flags = ["--set=data.train=text.txt", "--set=resources.device=cpu", "--until=2", "--wait"]
    assert muond.json("submit", ROOT / f"configs/{name}.yaml", *flags)["step"] == 2


def test_the_fine_tuning_example_works_as_its_comment_says(own_muond):
    """A folder of the Hub's name stands for it."""
    model = own_muond.folder / "configs/distilbert/distilgpt2"
    config = transformers.GPT2Config(
        vocab_size=300, n_positions=128, n_embd=16, n_layer=1, n_head=2
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(model)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = shutil.copy(own_muond.folder / "text.txt", own_muond.folder / "input.txt")
    tokenizer.train([str(text)], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(model / "tokenizer.json"))
    example = shutil.copy(ROOT / "configs/finetune.yaml", own_muond.folder / "configs")

    (command,) = re.findall(r"^#   (.*)", Path(example).read_text(), re.M)
    run_id = run_in_shell(own_muond, command).split()[-1]
    assert own_muond.json("inspect", run_id)["state"] == "succeeded"


def test_the_readmes_first_run(own_muond):
    shutil.copy(own_muond.folder / "text.txt", own_muond.folder / "input.txt")
    assert "http://127.0.0.1:" in run_in_shell(own_muond, shell_block("README.md", "muonctl init"))
    (run,) = own_muond.json("list")["runs"]
    assert (run["state"], len(run["last_workers"]), run["warnings"]) == ("succeeded", 1, [])
    talk = transformers.pipeline("text-generation", str(own_muond.folder / "my-model"))
    (said,) = talk("the ", max_new_tokens=30, do_sample=False)
    assert len(said["generated_text"]) == 34 and set(said["generated_text"]) <= set("etaoinshrdlu ")


@pytest.mark.parametrize("page", ["experiments", "notebooks"])
def test_a_page_works_from_top_to_bottom(own_muond, page):
    """Its job is the starter, made short."""
    own_muond.ctl("init", "--data=text.txt")
    job = yaml.safe_load((own_muond.folder / "job.yaml").read_text())
    keys = {"training.steps": 12, "training.batch_size": 2, "training.micro_batch_size": None}
    keys |= {f"training.{group}.schedule": {"type": "cosine"} for group in ("muon", "adamw")}
    (own_muond.folder / "job.yaml").write_text(yaml.safe_dump(changed(job, keys)))
    text = (ROOT / f"docs/{page}.md").read_text()
    (own_muond.folder / "page.py").write_text(
        "".join(re.findall(r"```python\n(.*?)```", text, re.S))
    )
    run_in_shell(own_muond, "".join(re.findall(r"```sh\n(.*?)```", text, re.S)) + "python page.py")
    assert own_muond.json("list", "--state=succeeded")["runs"]
    assert not own_muond.json("list", "--state=failed")["runs"]


@pytest.mark.slow
def test_the_fine_tuning_page_works_from_top_to_bottom(own_muond):
    """A folder of the Hub's name stands for it."""
    model = own_muond.folder / "HuggingFaceTB/SmolLM2-135M-Instruct"
    save_tokenizer(model)
    random_model("llama", vocab_size=301, max_position_embeddings=512).save_pretrained(model)
    write_jsonl(own_muond.folder / "chats.jsonl", [{"messages": own} for own in made_up_chats(60)])
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.S)
    assert "'role': 'assistant'" in run_in_shell(own_muond, "".join(blocks))
    assert (own_muond.folder / "best/model.safetensors").exists()


def test_the_readmes_optimizer_takes_a_step():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    before = model[0].weight.detach().clone()
    exec(block, {"model": model, "loss": model(torch.ones(4)).sum()})
    assert not torch.equal(before, model[0].weight)


def test_the_manuals_backup_commands(own_muond):
    run = own_muond.train(TINY_JOB)
    script = shell_block("docs/checkpoints.md", "muonctl backup").replace("/backups", "$PWD")
    printed = run_in_shell(own_muond, script + "MUOND_HOME=monday muonctl shutdown")
    assert run["id"] in printed and "now has 1 run" in printed


def test_the_manuals_task_trains_in_the_terminal_and_as_a_run(own_muond):
    for name, text in re.findall(
        r"```\w+\n# (\S+)\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.S
    ):
        (own_muond.folder / name).write_text(text)
    run_in_shell(own_muond, shell_block("docs/tasks.md", "muonctl run"))
    (run,) = own_muond.json("list")["runs"]
    assert run["state"] == "succeeded" and run["scalars"]["val_accuracy"] > 0.9


@pytest.mark.skipif(not all(map(shutil.which, ["grpcurl", "jq"])), reason="needs grpcurl and jq")
def test_the_manuals_grpcurl_commands_submit_and_resume(own_muond):
    own_muond.ctl("init", "--data=text.txt")
    own_muond.ctl("status")
    run = json.loads(run_in_shell(own_muond, shell_block("docs/jobs.md", "SubmitRun")))
    assert own_muond.json("wait", run["id"])["step"] == 100
    run_in_shell(own_muond, shell_block("docs/jobs.md", "ResumeRun").replace("RUN", run["id"]))
    assert own_muond.json("wait", run["id"])["state"] == "succeeded"


def test_every_link_in_the_installed_manual_leads_somewhere(tmp_path):
    build = Path(shutil.which("muonctl")).parents[1]
    subprocess.run(
        ["cmake", "--install", build, "--prefix", tmp_path], check=True, capture_output=True
    )
    manual = tmp_path / "share/muond"
    for page in [manual / "README.md", *manual.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (page, anchor)


def test_the_key_reference_is_the_schemas():
    printed = subprocess.run(["muond", "--keys"], capture_output=True, text=True, check=True).stdout
    assert (ROOT / "docs/keys.md").read_text() == printed, (
        "run `./dev exec muond --keys > docs/keys.md`"
    )
