"""`torch.cuda` for the simulator. A build for the CPU has the module, but its functions refuse."""

import torch
from torch import accelerator

NAME = "simulated GPU"
DEVICES = 4


def _exchange_device(index):
    if index < 0:
        return -1
    before = accelerator.current_device_index()
    accelerator.set_device_index(index)
    return before


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _generator(device=None):
    with torch.cuda.device(_index(device)):
        return torch.ops.simulated_gpu.generator()


def _seed_all(seed):
    for index in range(DEVICES):
        _generator(index).manual_seed(int(seed))


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    holder = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    torch.ops.simulated_gpu.resize_storage(holder, size)
    return storage


def install():
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        _exchange_device=_exchange_device,
        # Dynamo takes one function under two names for a mistake.
        _maybe_exchange_device=lambda index: _exchange_device(index),
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: DEVICES,
        current_device=accelerator.current_device_index,
        set_device=lambda device: accelerator.set_device_index(_index(device)),
        synchronize=lambda device=None: accelerator.synchronize(_index(device)),
        current_stream=lambda device=None: accelerator.current_stream(_index(device)),
        get_device_name=lambda device=None: NAME,
        get_device_capability=lambda device=None: (9, 0),
        manual_seed=lambda seed: _generator().manual_seed(int(seed)),
        manual_seed_all=_seed_all,
        get_rng_state=lambda device=None: _generator(device).get_state(),
        set_rng_state=lambda state, device=None: _generator(device).set_state(state),
    )
    torch.UntypedStorage.resize_ = _resize_storage
