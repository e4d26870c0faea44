"""The simulator catches what a GPU might get wrong, and passes the same code once it is mended."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d, rms_norm, scaled_dot_product_attention

from support.device import needs_the_simulator

pytestmark = [pytest.mark.gpu, needs_the_simulator]


@pytest.fixture(autouse=True)
def idle_device():
    yield
    torch.cuda.synchronize()


def test_a_missing_stream_wait_is_caught():
    def add_on_another_stream(waits):
        x, side = torch.ones(5, device="cuda"), torch.Stream("cuda")
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with side:
            return x.add_(1).tolist()

    assert add_on_another_stream(waits=True) == [2] * 5
    with pytest.raises(RuntimeError, match=r"a race: add_ on stream . does not wait for fill_"):
        add_on_another_stream(waits=False)


def test_a_tensor_freed_while_another_stream_reads_it_is_caught():
    def free_and_allocate(records):
        x, side = torch.ones(77_777, device="cuda"), torch.Stream("cuda")
        side.wait_stream(torch.cuda.current_stream())
        with side:
            x.sum()
        if records:
            x.record_stream(side)
        del x
        torch.zeros(77_777, device="cuda")
        torch.cuda.synchronize()

    free_and_allocate(records=True)
    with pytest.raises(RuntimeError, match=r"a race: .* does not wait for sum"):
        free_and_allocate(records=False)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_call_on_mixed_devices_is_caught(other):
    x, y = torch.ones(2, 2, device="cuda"), torch.ones(2, 2, device=other)
    assert (x @ y.to(x.device) * torch.tensor(2)).tolist() == [[4, 4]] * 2
    with pytest.raises(RuntimeError, match=f"on the same device, but mm .* on {other}"):
        x @ y


@pytest.mark.parametrize(
    ("start", "wait", "touch", "message"),
    [
        (
            "x = torch.ones(3, device='cuda')",
            "x = x.cpu()",
            "ctypes.c_float.from_address(x.data_ptr()).value",
            "the host touched device memory",
        ),
        (
            "x = torch.ones(3).pin_memory(); x.to('cuda', non_blocking=True); x.sum()",
            "torch.cuda.synchronize()",
            "x.zero_()",
            "the host touched pinned memory",
        ),
        (
            "x = torch.ones(3, device='cuda').to('cpu', non_blocking=True)",
            "torch.cuda.synchronize()",
            "x.sum()",
            "the host touched pinned memory",
        ),
    ],
    ids=["device memory read", "pinned buffer reused early", "pinned result read early"],
)
def test_the_host_touching_what_a_stream_may_use_is_caught(start, wait, touch, message):
    lines = [
        "import ctypes, torch",
        start,
        wait,
        touch,
        "print('mended', flush=True)",
        start,
        touch,
    ]
    done = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("mended\n", 97)
    assert message in done.stderr


def test_an_operator_without_a_deterministic_kernel_is_refused():
    x = torch.ones(1, 1, 6, 6, device="cuda", requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            adaptive_avg_pool2d(x, 4).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_device_has_its_own_generator_and_new_memory_holds_nan():
    def draw():
        torch.cuda.manual_seed(5)
        return torch.rand(4, device="cuda").tolist()

    state = torch.get_rng_state()
    assert draw() == draw() != torch.rand(4, device="cuda").tolist()
    assert torch.get_rng_state().equal(state)
    assert torch.empty(9, device="cuda").isnan().all()


def attend(**options):
    return lambda *heads: scaled_dot_product_attention(*heads, is_causal=True, **options)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "node"),
    [
        (attend(), [(2, 4, 9, 8)] * 3, torch.float32, "EfficientAttention"),
        (attend(enable_gqa=True), [(2, h, 9, 8) for h in (4, 2, 2)], torch.half, "FlashAttention"),
        (lambda x, w: rms_norm(x, [7], w, 1e-6), [(3, 5, 7), (7,)], torch.float32, "FusedRmsNorm"),
    ],
)
def test_a_stand_in_agrees_with_the_cpus_own_operator(function, shapes, dtype, node):
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]

    def with_gradients(device):
        given = [x.to(device, copy=True).requires_grad_() for x in inputs]
        y = function(*given)
        assert device == "cpu" or node in y.grad_fn.name()
        return [x.cpu() for x in (y, *torch.autograd.grad(y.sin().sum(), given))]

    limit = 20 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        with_gradients("cuda"), with_gradients("cpu"), atol=limit, rtol=limit
    )
