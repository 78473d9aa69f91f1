"""Lets SGLang import without its compiled kernels: every name is there, and calling one raises."""

import importlib.machinery
import sys

_MISSING = "scalar_type"  # SGLang computes with it at import, but has its own if it is absent


class _Kernel:
    def __init__(self, name):
        self.__name__ = name

    def __getattr__(self, name):
        return __getattr__(name)

    def __call__(self, *arguments, **options):
        raise NotImplementedError(f"the tests have no kernel {self.__name__}")


def __getattr__(name):
    if name.startswith("__") or name == _MISSING:
        raise AttributeError(name)
    return _Kernel(name)


class _Submodules:
    def find_spec(self, name, path=None, target=None):
        if name.startswith(f"{__name__}.") and name != f"{__name__}.{_MISSING}":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
