"""For a GPU package that a framework imports from: every name imports, and none can be called."""

import sys
from importlib.machinery import ModuleSpec


class Absent:
    def __init__(self, path):
        self._path = path

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Absent(f"{self._path}.{name}")

    def __call__(self, *arguments, **options):
        raise NotImplementedError(f"{self._path} needs a GPU")


def fill_with_absent_names(package):
    """Applies to the package, and to any submodule of it that does not exist."""

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            return ModuleSpec(name, Finder) if name.startswith(f"{package}.") else None

        @staticmethod
        def create_module(spec):
            return None

        @staticmethod
        def exec_module(module):
            module.__getattr__ = Absent(module.__name__).__getattr__
            vars(module).setdefault("__path__", [])

    Finder.exec_module(sys.modules[package])
    sys.meta_path.append(Finder)
