"""Compiles the Triton kernels for GPUs that need not be present, and prints what came out."""

import itertools
import json
import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from knnd_server.search.indexes.gpu import fused, kernel, launches
from knnd_server.search.indexes.gpu.card import Gpu

CAPABILITIES = 80, 89, 90, 100


def compiled(function, capability, types, fixed, **options):
    """Pointers are aligned, and so are the counts that end in `16`, as at run time."""
    types = types.split()
    kinds = [kind.removesuffix(":16") for kind in types]
    signature = dict(zip(function.arg_names, kinds, strict=False)) | dict.fromkeys(
        fixed, "constexpr"
    )
    aligned = {
        (at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if re.search("[*:]", kind)
    }
    source = ASTSource(function, signature, fixed, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options | fused.OPTIONS)


def facts(result):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(result.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    products = re.findall(r"tcgen05\.mma|wgmma\.mma_async|mma\.sync", result.asm["ptx"])
    found = {"registers": registers, "spilled": stack, "shared": result.metadata.shared}
    return found | {"products": sorted(set(products))}


def screen(capability, columns, launch):
    fixed = {"COLUMNS": columns, "QUERIES": launch.queries}
    fixed |= {"POINTS": launch.points, "DEPTH": launch.depth}
    types = "*fp16 *fp32 *fp16 *fp32 *i16 i32:16 i32 i32"
    options = {"num_warps": launch.warps, "num_stages": launch.stages}
    return facts(compiled(kernel.screen, capability, types, fixed, **options))


def others(capability):
    groups = "*i16 *fp32 *fp32 *i32 *i32 i32:16 i32 i32 fp32 fp32 fp32 fp32"
    points, rows = "*fp16 *fp16 *fp32 *i32 *i32 *i32 i32", Gpu.step_rows
    for function, types, fixed in (
        (kernel.list_groups, groups, {"FIRST": True, "BINS": 2048}),
        (kernel.list_groups, groups, {"FIRST": False, "BINS": 2048}),
        (kernel.list_points, points, {"COLUMNS": 128, "ROWS": rows}),
        (kernel.measure, "*fp32 *fp32 *i32 *i32 *fp32 i32:16 i32", {"ROWS": rows // 4}),
    ):
        yield facts(compiled(function, capability, types, fixed))


if __name__ == "__main__":
    screens = []
    for capability, columns in itertools.product(CAPABILITIES, (128, 768)):
        every = launches.candidates(columns)
        for launch in every if capability == 90 else every[-1:]:
            found = screen(capability, columns, launch)
            screens.append({"capability": capability, "columns": columns, **found})
    print(json.dumps({"screen": screens, "others": list(others(90))}))
