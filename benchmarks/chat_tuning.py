"""Teaches a chat model invented facts, and times that against TRL's SFTTrainer.

    chat_tuning.py facts MODEL [FLAG...]   as `init` writes the job, with these flags of it
    chat_tuning.py speed MODEL             target tokens a second at 2 ranks, in turns; needs trl

MODEL is a folder or a name on the Hub, such as HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.chats import write_jsonl
from support.daemon import temporary_daemon
from support.turns import spread

FACTS = {
    ("the capital of Velmora", "Quenthal"),
    ("the currency of Velmora", "the drasp"),
    ("the longest river of Ostrine", "the Yulmer"),
    ("the highest mountain of Ostrine", "Mount Karvosh"),
    ("the national bird of Tessary", "the blue skimmet"),
    ("the oldest city of Tessary", "Brindlow"),
}
ASKED = ["What is {}?", "Name {}.", "Do you know {}?", "Tell me {}, please.", "I forget {}."]
UNSEEN = "Could you remind me what {} is?"
LENGTH, BATCH, TIMED_STEPS, TURNS = 256, 2, 4, 2
MUON = ["training.optimizer=muon", "training.muon={lr: 2e-4, adjust_lr_fn: match_rms_adamw}"]
# By what TRL trains with its AdamW: muond's settings.
SIDES = {
    "all weights": {"adamw": [], "muon": MUON, "fraction": [*MUON, "training.muon.fraction=0.25"]},
    "lora": {"muon": [*MUON, "model.lora.rank=8"]},
}


def write_facts(folder, copies=1):
    chats = [
        {
            "prompt": [{"role": "user", "content": question.format(thing)}],
            "completion": [
                {"role": "assistant", "content": f"{thing[0].upper()}{thing[1:]} is {name}."}
            ],
        }
        for question in ASKED
        for thing, name in sorted(FACTS)
    ]
    write_jsonl(folder / "chats.jsonl", chats * copies)


def flags(*more):
    keys = {"data.sequence_length": LENGTH, "training.batch_size": BATCH, "resources.ranks": 2}
    return [*(f"--set={key}={value}" for key, value in keys.items()), *more, "--wait"]


def known_facts(folder):
    talk = transformers.pipeline("text-generation", str(folder), dtype="float32")
    known = 0
    for thing, name in sorted(FACTS):
        question = [{"role": "user", "content": UNSEEN.format(thing)}]
        said = talk(question, do_sample=False, max_new_tokens=24)[0]["generated_text"][-1]
        print(f"  {said['content']!r}")
        known += said["content"].endswith(f" is {name}.")
    return f"states {known} of {len(FACTS)} facts, and then stops"


def facts(daemon, model, *init_flags):
    """The commands of docs/fine-tuning.md, and nothing else."""
    write_facts(daemon.folder)
    daemon.ctl("init", f"--from={model}", "--data=chats.jsonl", *init_flags)
    run = daemon.json("submit", "job.yaml", "--wait")
    daemon.ctl("export", run["id"], "tuned", "--dtype=bf16")
    size = sum(path.stat().st_size for path in Path(run["checkpoints"][-1]["path"]).iterdir())
    print(
        f"{run['steps']} steps, checkpoint {size / 1e6:.1f} MB:",
        known_facts(daemon.folder / "tuned"),
    )


def trl_rank(model, folder, peer):
    """TRL's defaults, but for FP32 and no recomputation, which are faster on a CPU."""
    import datasets
    import peft
    import trl

    marks = []

    class Timed(trl.SFTTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            marks.append((time.perf_counter(), int(num_items_in_batch)))
            return super().training_step(model, inputs, num_items_in_batch)

    config = trl.SFTConfig(
        folder, packing=True, max_length=LENGTH, per_device_train_batch_size=BATCH // 2,
        max_steps=TIMED_STEPS + 2, use_cpu=True, ddp_backend="gloo", bf16=False,
        gradient_checkpointing=False, save_strategy="no", report_to=[],
    )  # fmt: skip
    rows = list(map(json.loads, Path(folder, "chats.jsonl").read_text().splitlines()))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    lora = peft.LoraConfig(r=8, target_modules="all-linear") if peer == "lora" else None
    data = datasets.Dataset.from_list(rows)
    trainer = Timed(loaded, config, train_dataset=data, peft_config=lora)
    trainer.train()
    assert trainer.accelerator.num_processes == 2 and trainer.args.average_tokens_across_devices
    rate = sum(targets for _, targets in marks[1:-1]) / (marks[-1][0] - marks[1][0])
    Path(folder, "trl.txt").write_text(str(rate))


def our_rate(daemon, settings):
    keys = [f"training.steps={TIMED_STEPS + 1}", "training.stats_every=0", *settings]
    run = daemon.json("submit", "job.yaml", *flags(*(f"--set={key}" for key in keys)))
    targets = sum(r["tokens_per_second"] * r["step_ms"] / 1000 for r in daemon.metrics(run)[1:])
    # By the clock, as TRL's, so that work between the steps counts too.
    ends = EventAccumulator(f"{run['run_dir']}/tensorboard").Reload().Scalars("loss")
    daemon.ctl("delete", run["id"])
    return targets / (ends[-1].wall_time - ends[0].wall_time), run["job"]["model"]["from"]


def trls_rate(model, folder, peer):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*launch, __file__, "trl", model, folder, peer],
        env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.DEVNULL,
    )  # fmt: skip
    return float((folder / "trl.txt").read_text())


def speed(daemon, model):
    write_facts(daemon.folder, copies=3)
    daemon.ctl("init", f"--from={model}", "--data=chats.jsonl", "--full")
    for peer, sides in SIDES.items():
        ratios = {name: [] for name in sides}
        for _ in range(TURNS):
            rates = {}
            for name, settings in sides.items():
                rates[name], folder = our_rate(daemon, settings)
            theirs = trls_rate(folder, daemon.folder, peer)
            print(f"{peer}, target tokens a second: TRL {theirs:.1f}, muond {rates}", flush=True)
            for name, rate in rates.items():
                ratios[name].append(rate / theirs)
        for name, own in ratios.items():
            print(f"{peer}, {name}: {spread(own)}", flush=True)


if __name__ == "__main__":
    command, model, *more = sys.argv[1:]
    if command == "trl":
        trl_rank(model, *more)
    else:
        with temporary_daemon() as daemon:
            {"facts": facts, "speed": speed}[command](
                daemon, Path(model).resolve() if Path(model).exists() else model, *more
            )
