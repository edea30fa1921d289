"""Puts stand-ins in the place of a library's functions."""

import sys
from collections import Counter
from types import SimpleNamespace

H100 = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 * 10**9)
calls = Counter()  # by kernel, in this process


def modules_of(*packages):
    return [module for name, module in list(sys.modules.items()) if name.startswith(packages) and module]


def replace_kernels(owner, stand_ins):
    """Wherever Transformer Engine or Megatron has bound them, since both import some by name."""
    replacements = {}
    for name, stand_in in stand_ins.items():
        original = getattr(owner, name)
        replacements[id(original)] = (original, _counted(name, stand_in))
    for module in modules_of("transformer_engine", "megatron"):
        for name, value in list(vars(module).items()):
            if id(value) in replacements:
                vars(module)[name] = replacements[id(value)][1]


def _counted(name, function):
    def call(*args, **kwargs):
        calls[name] += 1
        return function(*args, **kwargs)

    return call
