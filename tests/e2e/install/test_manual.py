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
from safetensors.torch import save_file

from support.chats import made_up_chats, save_tokenizer, write_jsonl
from support.daemon import ROOT, TINY_JOB, changed
from support.families import random_model
from support.manual import block, blocks, shell_block
from support.network import listener

# test_exported.py runs those in examples/exported.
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


@pytest.mark.parametrize("page", ["experiments", "notebooks", "explaining"])
def test_a_page_works_from_top_to_bottom(own_muond, page):
    """Its job is the starter, made short. Two earlier runs share its name, and did worse."""
    own_muond.ctl("init", "--data=text.txt")
    job = yaml.safe_load((own_muond.folder / "job.yaml").read_text())
    keys = {"training.steps": 12, "training.batch_size": 2, "training.micro_batch_size": None}
    keys |= {f"training.{group}.schedule": {"type": "cosine"} for group in ("muon", "adamw")}
    (own_muond.folder / "job.yaml").write_text(yaml.safe_dump(changed(job, keys)))
    for _ in range(2 * (page == "experiments")):
        own_muond.ctl("submit", "job.yaml", "--set=training.steps=1", "--wait")
    (own_muond.folder / "page.py").write_text("".join(blocks(f"docs/{page}.md", "python")))
    run_in_shell(own_muond, "".join(blocks(f"docs/{page}.md", "sh")) + "python page.py")
    assert own_muond.json("list", "--state=succeeded")["runs"]
    assert not own_muond.json("list", "--state=failed")["runs"]


@pytest.mark.slow
def test_the_fine_tuning_page_works_from_top_to_bottom(own_muond):
    """A folder of the Hub's name stands for it."""
    model = own_muond.folder / "HuggingFaceTB/SmolLM2-135M-Instruct"
    save_tokenizer(model)
    random_model("llama", vocab_size=301, max_position_embeddings=512).save_pretrained(model)
    write_jsonl(own_muond.folder / "chats.jsonl", [{"messages": own} for own in made_up_chats(60)])
    script = "".join(blocks("docs/fine-tuning.md", "sh"))
    assert "'role': 'assistant'" in run_in_shell(own_muond, script)
    assert (own_muond.folder / "best/model.safetensors").exists()


def test_the_pytorch_pages_optimizer_explains_itself(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    scope = {"model": torch.nn.Linear(4, 4), "torch": torch, "rank": 0}
    for lines in blocks("docs/pytorch.md", "python"):
        exec(lines, scope)
    scope["optimizer"].load_state_dict(torch.load("optimizer.pt"))
    routes = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert routes[1:3] == ["weight", "bias"]


def test_the_optimizer_pages_blocks_are_parts_of_jobs(muond):
    def planned(job, more=""):
        (path := muond.folder / "page.yaml").write_text(yaml.safe_dump(job) + more)
        return muond.json("plan", path)

    def part(page, holding):
        return block(f"docs/{page}.md", "yaml", holding)

    bare = changed(TINY_JOB, {"training": {"steps": 2000, "batch_size": 2}})
    pasted = planned(bare, part("reference/presets", "HybridMuon"))
    assert pasted["job"]["training"]["muon"]["preset"] == "deepmd"
    recipe = yaml.safe_load(part("optimizer", "momentum_warmup"))
    recipe["training"] |= {"steps": 2000, "batch_size": 2, "optimizer": "muon"}
    assert planned(TINY_JOB | recipe)["job"]["training"]["ema"] == {"decay": 0.999}

    shapes = {"a.qkv.weight": (192, 8), "a.q_proj.weight": (8, 8), "a.confidence_head.w": (8, 8)}
    shapes["a.mix.kernel"] = (3, 8, 2, 4)
    prefixes = ["param", *(f"grad/{step}" for step in range(1, 5))]
    tensors = {f"{own}/{name}": torch.randn(shapes[name]) for own in prefixes for name in shapes}
    save_file(tensors, muond.folder / "recorded.safetensors")
    replay = yaml.safe_load(part("reference/presets", "replay"))
    assert [own["step"] for own in muond.train(replay)["checkpoints"]] == [1, 2, 3, 4]
    replay["training"] |= yaml.safe_load(part("optimizer", "split"))
    routes = {own["name"]: own["route"] for own in planned(replay)["parameters"]}
    assert [routes[name] for name in shapes] == ["muon", "muon", "adamw", "muon"]


def test_the_service_pages_config_and_commands(hosts, own_muond):
    """Its addresses become those of the tests' own hosts."""
    address = f"{hosts.addresses[0]}:7070"
    listener(own_muond.home, address, tls=True)
    config = block("docs/cluster.md", "yaml", "launch_agent").replace("10.0.0.1:7070", address)
    config = config.replace("node2", hosts.addresses[1])
    config = config.replace("agent: ssh", f"agent: {hosts.agent(own_muond.folder)}")
    (own_muond.home / "muond.yaml").write_text(config)
    own_muond.start(prefix=hosts.inside(0))
    script = shell_block("docs/cluster.md", "MUOND_TLS_CA").replace("10.0.0.1:7070", address)
    elsewhere = {"PATH": own_muond.env["PATH"], "MUOND_HOME": str(own_muond.folder / "none")}
    printed = subprocess.check_output(
        [*hosts.inside(1), "bash", "-euc", script], cwd=own_muond.home, env=elsewhere, text=True
    )
    assert str(own_muond.process.pid) in printed and hosts.addresses[1] in printed


def test_the_install_pages_completion(muond):
    script = shell_block("docs/install.md", "completion") + "complete -p muonctl"
    assert " -F " in run_in_shell(muond, script)


def test_the_models_pages_job_trains(muond):
    job = yaml.safe_load(block("docs/models.md", "yaml", "llama"))
    short = {"data.train": "text.txt", "training.steps": 1, "training.batch_size": 2}
    assert muond.train(changed(job, short))["val_loss"] > 0


@pytest.mark.slow
def test_the_manuals_exported_module_trains(own_muond, monkeypatch):
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)

        def forward(self, image, label):
            return torch.nn.functional.cross_entropy(self.head(self.body(image)), label)

    monkeypatch.chdir(own_muond.folder)
    images, labels = torch.randn(40, 8), torch.arange(40) % 2
    save_file({"image": images, "label": labels}, "samples.safetensors")
    scope = {"model": Classifier(), "images": images[:4], "labels": labels[:4]}
    exec(block("docs/reference/tasks.md", "python", "muond.export"), scope)
    job = yaml.safe_load(block("docs/reference/tasks.md", "yaml", "exported"))
    run = own_muond.train(job | {"training": {"steps": 2, "batch_size": 4, "optimizer": "muon"}})
    assert run["step"] == 2 and run["val_loss"] > 0


def test_the_manuals_backup_commands(own_muond):
    run = own_muond.train(TINY_JOB)
    script = shell_block("docs/backups.md", "muonctl backup").replace("/backups", "$PWD")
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
    for page in [manual / "README.md", *manual.glob("docs/**/*.md")]:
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
