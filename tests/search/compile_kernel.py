"""Compiles the Triton kernel for GPUs that need not be present, and prints what came out."""

import itertools
import json

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from knnd_server.search.indexes.gpu import kernel

TYPES = ["*fp16", "*fp32", "*fp32", "*fp16", "*fp32", "*fp32", "*i64", "*i32", "i32", "i32", "i32"]


def compiled(capability, collect, queries, columns):
    fixed = {"COLLECT": collect, "COLUMNS": columns, "QUERIES": queries}
    fixed |= {"POINTS": kernel.POINTS, "DEPTH": kernel.DEPTH}
    fixed |= dict.fromkeys(["lowest"] if collect else ["lists", "lengths"])
    signature = dict(zip(kernel.score_tiles.arg_names, TYPES, strict=False)) | dict.fromkeys(
        fixed, "constexpr"
    )
    aligned = {
        (at,): [["tt.divisibility", 16]]
        for at, kind in enumerate(signature.values())
        if "*" in kind
    }
    source = ASTSource(kernel.score_tiles, signature, fixed, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), kernel.LAUNCHES[queries])


if __name__ == "__main__":
    built = []
    for choice in itertools.product((80, 90), (False, True), kernel.LAUNCHES, (128, 768)):
        result = compiled(*choice)
        wanted = "wgmma.mma_async" if choice[0] == 90 and choice[2] >= 64 else "mma.sync"
        facts = {"tensor_cores": wanted in result.asm["ptx"], "shared": result.metadata.shared}
        built.append({"capability": choice[0], "variant": choice[1:], **facts})
    print(json.dumps(built))
