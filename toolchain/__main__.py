import sys

from toolchain.build import build
from toolchain.compiler import CompileError

try:
    for built in build():
        print(f"built {built.name}")
except CompileError as error:
    sys.exit(str(error))
