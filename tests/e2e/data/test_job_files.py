"""Files as people save them, and input past the stated limits."""

import contextlib
import json
import struct
import subprocess

import pytest
import transformers
import yaml

from support.daemon import TINY_JOB, Daemon, changed

CONFIG = {
    "model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 80,
    "num_hidden_layers": 1, "num_attention_heads": 4, "rms_norm_eps": 1e-5, "hidden_act": "silu",
}  # fmt: skip


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """It and each of its workers are killed past 2 GB of memory or 30 s of a processor."""
    with contextlib.closing(Daemon(tmp_path_factory.mktemp("capped"))) as daemon:
        daemon.start(prefix=["prlimit", "--data=2000000000", "--cpu=30"])
        yield daemon


def alias_bomb():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    return "\n".join(["a0: &a0 x", *levels])


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("name: " + "x" * 2**21, "larger than the limit of 1 MiB"),
        ("name: " + "[" * 500_000, "nested more than 32 deep"),
        (alias_bomb(), "aliases expand too far"),
        (changed(TINY_JOB, {"model.hidden_size": 2**19}), "this host has"),
        (changed(TINY_JOB, {"model.vocab_size": 2**24, "model.hidden_size": 2**14}), "host has"),
        (changed(TINY_JOB, {"model.num_hidden_layers": 10**8}), "at most"),
        (changed(TINY_JOB, {"resources.ranks": 65536}), "this host has"),
        (changed(TINY_JOB, {"training.batch_size": 2**24}), "one batch takes"),
        (
            changed(TINY_JOB, {
                "model.type": "qwen3_moe", "model.num_hidden_layers": 4096,
                "model.num_experts": 4096, "model.moe_intermediate_size": 4096,
                "model.num_experts_per_tok": 2,
            }),
            "the limit over all layers",
        ),
    ],
    ids=["size", "nesting", "aliases", "width", "vocab", "layers", "ranks", "batch", "experts"],
)  # fmt: skip
def test_a_job_past_a_limit_is_refused_cheaply(capped, job, message):
    assert message in capped.refusal(job)


def test_a_safetensors_header_past_the_limit_is_not_read(capped):
    with (capped.folder / "huge.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 2**32) + b"{")
        file.truncate(2**33)
    job = {"model": {"type": "replay", "from": "huge.safetensors"}, "training": {"steps": 1}}
    assert "its header is over 100000000 bytes" in capped.refusal(job)


def test_paths_may_have_spaces_accents_and_a_tilde(own_muond):
    own_muond.env["HOME"] = str(own_muond.folder)
    folder = own_muond.folder / "mes données [2]"
    folder.mkdir()
    (own_muond.folder / "text.txt").rename(folder / "été 1.txt")
    for path in ("été 1.txt", "~/mes données [2]/été 1.txt", "*.txt"):
        job = folder / "mon job.yaml"
        job.write_text(yaml.safe_dump(changed(TINY_JOB, {"data.train": path}), allow_unicode=True))
        assert own_muond.json("plan", job)["data_digest"]


def test_a_models_config_as_people_save_it_gives_the_clean_ones_model(muond, tmp_path):
    def model_of(text):
        (tmp_path / "config.json").write_bytes(text.encode())
        job = muond.write(changed(TINY_JOB, {"model": {"from": str(tmp_path)}}))
        return muond.json("plan", job)["job"]["model"]

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG)).save_pretrained(tmp_path)
    clean = json.dumps(CONFIG, indent=2)
    expected = model_of(clean)
    for text in (
        "\ufeff" + clean.replace("\n", "\r\n"),
        json.dumps(CONFIG | {"model_type": "Llama"}, indent="\t"),
        json.dumps(CONFIG | {"_name_or_path": "C:\\é\\🦙", "max_length": float("inf")}),
        json.dumps(CONFIG | {"hidden_size": "32", "vocab_size": 256.0}, separators=(",", ":")),
    ):
        assert model_of(text) == expected, text
    ropes = {"rope_scaling": {}, "rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}
    assert model_of(json.dumps(CONFIG | ropes))["rope_theta"] == 5e5


def test_a_daemons_config_as_people_save_it_gives_the_clean_ones_slots(own_muond):
    text = "\ufefflauncher: MPIRun\r\nmax_queued: 1e3\r\n"
    text += "hosts:\r\n- <<: {cpus: '1_0', gpus: 7}\r\n  name: localhost\r\n  gpus: 00\r\n"
    (own_muond.home / "muond.yaml").write_bytes(text.encode())
    slots = own_muond.json("status")["slots"]
    assert (slots["cpus"], slots["gpus"]) == (10, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hosts:\n\t- name: a", ":2: this line is indented with a tab"),
        ("http_address: http://127.0.0.1:9465", "takes HOST:PORT"),
        ("max_queued:", ":1: max_queued: has no value"),
        ("slurm: {max_jobs: 5}", ":1: slurm: is given, but `launcher: slurm` is not"),
        ("launcher: slurm\nhosts: [{name: localhost}]", ":2: hosts: cannot stand beside"),
        ("launcher: slurm\nslurm: {sbatch_args: -p gpu}", "takes one --NAME or --NAME=VALUE"),
    ],
)
def test_a_bad_config_names_its_line(tmp_path, text, message):
    (tmp_path / "muond.yaml").write_text(text)
    done = subprocess.run(["muond", "--home", tmp_path], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and message in done.stderr


def test_fences_around_a_job_go_and_those_in_a_block_scalar_stay(muond, tmp_path):
    note = "```sh\nkey:\u00a0value\n```\n"
    block = "".join(f"    {line}\n" for line in note.splitlines())
    text = f"```yaml\n{yaml.safe_dump(TINY_JOB)}labels:\n  note: |\n{block}```\n"
    (muond.folder / "fenced.yaml").write_text(text)
    assert muond.json("plan", muond.folder / "fenced.yaml")["job"]["labels"] == {"note": note}
