"""Loads the simulator as PyTorch is imported, in every Python that has this folder on its path."""

import ctypes
import importlib.util
import os
import sys


class _AroundTorch:
    def find_spec(self, name, _path, _target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        place = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(place, self)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._import(execute, module)
        return spec

    def _import(self, execute, module):
        # LibTorch looks for CUDA only once, and does so during the import.
        ctypes.CDLL(os.environ["MUOND_SIMULATED_GPU"])
        execute(module)
        import simulated_torch_cuda

        simulated_torch_cuda.install()


if "MUOND_SIMULATED_GPU" in os.environ:
    sys.meta_path.insert(0, _AroundTorch())
