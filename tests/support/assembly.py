"""Small kernels for the simulator, from assembly or HIP, and a way to launch them.

Each build starts the compiler, so put many kernels into one.
"""

import tempfile
from pathlib import Path

import numpy as np

import cdnasim
from toolchain import compiler

_SNIPPET = """
.text
.globl {name}
.p2align 8
.type {name},@function
{name}:
s_load_dwordx8 s[8:15], s[0:1], 0
s_waitcnt lgkmcnt(0)
{body}
s_endpgm
.rodata
.p2align 6
.amdhsa_kernel {name}
{directives}
.end_amdhsa_kernel
"""

_DESCRIPTOR = {
    "user_sgpr_kernarg_segment_ptr": 1,
    "system_sgpr_workgroup_id_y": 1,
    "system_sgpr_workgroup_id_z": 1,
    "system_vgpr_workitem_id": 2,
    "next_free_sgpr": 96,
    "next_free_vgpr": 256,
    "accum_offset": 128,
    "float_denorm_mode_32": 3,
    "group_segment_fixed_size": 4096,
}

_METADATA = """
  - {{.name: {name}, .symbol: {name}.kd, .kernarg_segment_size: 32, .kernarg_segment_align: 8,
      .group_segment_fixed_size: 0, .private_segment_fixed_size: 0, .wavefront_size: 64,
      .sgpr_count: 0, .vgpr_count: 0, .max_flat_workgroup_size: 1024}}"""

_HIP_PRELUDE = """
#define KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 512))) void
#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))
#define THREAD __builtin_amdgcn_workitem_id_x()
#define WORKGROUP __builtin_amdgcn_workgroup_id_x()
"""


def from_snippets(snippets, arch="gfx942", **descriptor):
    """A kernel for each value of the dict `snippets`, under the same key. `;` ends an instruction.

    A snippet starts with 32 bytes of arguments in s[8:15], the workgroup's ids in s2 to s4 and the
    thread's in v0. It has v0-v127, a0-a127 and 4 KiB of LDS unless `descriptor`, whose keys are
    `.amdhsa_` directives, says otherwise. Use numbered labels (`1:`, `s_branch 1b`).
    """
    names = {key: f"snippet{n}" for n, key in enumerate(snippets)}
    directives = "\n".join(f".amdhsa_{k} {v}" for k, v in (_DESCRIPTOR | descriptor).items())
    text = "".join(
        _SNIPPET.format(name=names[key], body=body.replace(";", "\n"), directives=directives)
        for key, body in snippets.items()
    )
    text += ".amdgpu_metadata\n---\namdhsa.version: [1, 2]\namdhsa.kernels:"
    text += "".join(_METADATA.format(name=name) for name in names.values())
    code = cdnasim.CodeObject(compiler.assemble(text + "\n...\n.end_amdgpu_metadata\n", arch))
    return {key: code.kernel(name) for key, name in names.items()}


def from_snippet(body, arch="gfx942", **descriptor):
    return from_snippets({0: body}, arch, **descriptor)[0]


def from_hip(source, arch="gfx942", flags=()):
    """The kernels of HIP text, by name. It may use the macros of `_HIP_PRELUDE`."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "test.hip")
        path.write_text(_HIP_PRELUDE + source)
        assembly = compiler.compile_hip(path, arch, flags)
    return cdnasim.CodeObject(compiler.assemble(assembly, arch)).kernels


def run(kernel, *arguments, grid=(1,), block=(64,), checks=cdnasim.Check.STRICT, **options):
    """Launches with NumPy arrays, passed as pointers, and NumPy scalars, passed by value."""
    packed, buffers = b"", []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            buffers.append(cdnasim.Buffer.of(argument))
            argument = np.uint64(argument.ctypes.data)
        packed += bytes(-len(packed) % argument.itemsize) + argument.tobytes()
    return cdnasim.launch(kernel, packed, grid, block, buffers, checks=checks, **options)
