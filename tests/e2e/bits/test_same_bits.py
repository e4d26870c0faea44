import pytest

from support.daemon import AVX2, TINY_JOB, changed
from support.pretence import pretending_mpirun
from support.tasks import task_job


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_ranks_layouts_and_resumes_change_nothing(muond, precision):
    job = changed(TINY_JOB, {"training.precision": precision, "training.eval_every": 5})
    expected = muond.trajectory(muond.train(job))
    assert [row[0] for row in expected[1]] == list(range(1, 21))
    for ranks in (2, 3):
        for layout in ("owner", "rows"):
            run = muond.train(changed(job, {"resources.ranks": ranks, "resources.layout": layout}))
            assert muond.trajectory(run) == expected, (ranks, layout)

    run = muond.train(changed(job, {"resources.ranks": 2}), "--until=2")
    assert (run["state"], run["step"]) == ("paused", 2)
    run = muond.resume(run, {"resources.ranks": 3, "resources.layout": "rows"}, "--until=5")
    assert muond.trajectory(muond.resume(run, {"resources.ranks": 1})) == expected


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_hosts_and_the_keepers_of_sums_change_nothing(muond, own_muond, precision):
    mpirun = pretending_mpirun(own_muond.folder, ranks_per_host=2)
    own_muond.configure({"hosts": [{"name": "localhost", "cpus": 4, "gpus": 0}], "mpirun": mpirun})
    job = changed(TINY_JOB, {"training.batch_size": 14, "training.reduce_precision": precision})
    whole = muond.train(job)
    run = own_muond.train(changed(job, {"resources.ranks": 3}), "--until=4")
    for until, ranks, weights, keeper in [
        (8, 4, "sharded_per_host", "host"),
        (12, 3, "sharded", "all"),
        (16, 3, "sharded_per_host", "rank"),
        (20, 4, "replicated", "host"),
    ]:
        keys = {"resources": {"ranks": ranks, "weights": weights, "partial_sums": keeper}}
        run = own_muond.resume(run, keys, f"--until={until}")
    assert own_muond.trajectory(run) == muond.trajectory(whole)
    if precision == "bf16":
        exact = muond.train(changed(job, {"training.reduce_precision": None}))
        assert exact["fingerprint"] != whole["fingerprint"]
        assert whole["loss"] == pytest.approx(exact["loss"], rel=1e-2)


def test_adamw_with_fewer_lanes_than_micro_batches_or_ranks(muond):
    job = changed(
        TINY_JOB, {"training.optimizer": None, "training.muon": None, "training.lanes": 2}
    )
    whole = muond.train(job)
    paused = muond.train(changed(job, {"resources.ranks": 3}), "--until=6")
    assert muond.trajectory(muond.resume(paused, {"resources.ranks": 2})) == muond.trajectory(whole)
    assert whole["lr_muon"] is None
    assert whole["job"]["training"]["optimizer"] == "adamw"


@pytest.mark.parametrize(
    "muon",
    [
        {"preset": "deepmd", "schedule": {"type": "exp", "final_lr": 1e-5, "decay_steps": 3}},
        {"preset": "burn", "dampening": 0.2, "cautious_weight_decay": True, "weight_decay": 0.1},
        {"preset": "dion", "normuon_beta2": 0.9, "schedule": {"type": "wsd", "warmup_steps": 3}},
    ],
    ids=lambda muon: muon["preset"],
)
def test_each_preset_resumes_bit_for_bit(muond, muon):
    routes = [{"match": "*.q_proj.weight", "to": "muon", "heads": 4}]
    job = changed(
        TINY_JOB, {"training.muon": muon, "training.adamw": None, "training.routes": routes}
    )
    paused = muond.train(
        changed(job, {"resources.ranks": 3, "resources.layout": "rows"}), "--until=5"
    )
    resumed = muond.resume(paused, {"resources.ranks": 2, "resources.layout": "owner"})
    assert muond.trajectory(resumed) == muond.trajectory(muond.train(job))


def test_the_fingerprint_tells_experiments_apart(muond):
    job = changed(TINY_JOB, {"training.steps": 1, "training.muon.lr": 0, "training.adamw.lr": 0})
    # With no rate, the last two differ from the first in their optimizer state alone.
    variants = [
        {},
        {"training.seed": 4},
        {"training.muon.momentum": 0.9},
        {"training.muon.magma": True},
    ]
    assert len({muond.train(changed(job, keys))["fingerprint"] for keys in variants}) == len(
        variants
    )


def test_another_thread_count_goes_on_with_a_warning(muond):
    run = muond.resume(muond.train(TINY_JOB, "--until=2"), {"resources.threads_per_rank": 2})
    assert run["state"] == "succeeded"
    assert any("threads_per_rank changed from 1 to 2" in warning for warning in run["warnings"])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
def test_a_processor_with_only_avx2_trains_the_same_model(muond, own_muond, precision, tolerance):
    own_muond.env |= AVX2
    # Large enough for each matmul's fastest kernel.
    keys = {"model.hidden_size": 256, "model.intermediate_size": 512, "data.sequence_length": 64}
    keys |= {"training.steps": 3, "training.precision": precision}
    job = changed(TINY_JOB, keys | {"training.muon.ns_precision": precision})
    held = own_muond.train(job)
    assert held["environment"]["processor"].endswith("AVX2")
    assert held["environment"]["auto_ns_precision"] == "fp32"
    assert held["loss"] == pytest.approx(muond.train(job)["loss"], rel=tolerance)


def test_no_variable_of_the_daemons_changes_a_jobs_arithmetic(muond, own_muond, tmp_path):
    lines = """
    import os
    from torch._inductor import config as inductor
    torch.backends.cudnn.benchmark = True

    def loss(net, batch):
        assert torch.get_float32_matmul_precision() == "highest" and not inductor.max_autotune
        assert not torch.backends.cudnn.benchmark
        assert {"NVIDIA_TF32_OVERRIDE", "MKL_CBWR", "JAX_DISABLE_JIT"}.isdisjoint(os.environ)
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
        assert os.environ["CUDNN_PATH"] == "/opt/cudnn"
        return net.first(batch[0]).square().mean()
    """
    own_muond.env |= {
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1", "NVIDIA_TF32_OVERRIDE": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":16:8", "TORCHINDUCTOR_MAX_AUTOTUNE": "1",
        "MKL_CBWR": "SSE2", "ONEDNN_MAX_CPU_ISA": "SSE41", "CUDNN_PATH": "/opt/cudnn",
        "JAX_DISABLE_JIT": "1",
    }  # fmt: skip
    own_muond.train(task_job(tmp_path, lines, {"model.compile": True}))
    job = changed(TINY_JOB, {"resources.ranks": 2})
    assert own_muond.trajectory(own_muond.train(job)) == muond.trajectory(muond.train(job))
    report = own_muond.ctl("doctor").stdout
    assert "ranks do not get " in report and "MKL_CBWR" in report and "CUDNN_PATH" not in report
