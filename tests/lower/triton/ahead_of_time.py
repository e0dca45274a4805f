"""Compiles Triton kernels for a GPU that is not there, and prints what came out as JSON.

It runs as a process of its own, since Triton cannot both interpret and compile in one.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import gradweld as gw
from gradweld.compiler.lower.triton import emit, jit, scalars
from gradweld.compiler.trace.frame import Variant
from gradweld.runtime.program.routes import Router
from tests.recipes import every_op

CASES = {
    "adamw": lambda: ([gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)], torch.float32, {}),
    "bf16": lambda: ([gw.adamw()], torch.bfloat16, {"state_dtype": torch.bfloat16}),
    "mixed": lambda: ([gw.adamw()], torch.bfloat16, {}),
    "int8": lambda: ([gw.adamw()], torch.bfloat16, {"state_dtype": torch.int8}),
    "exact": lambda: (
        [gw.adamw()],
        torch.float16,
        {"state_dtype": "int8", "rounding": "exact"},
    ),
    "units": lambda: ([gw.monitor(), gw.adafactor(), gw.sparse(0.5)], torch.float64, {}),
    "ops": lambda: ([every_op(lr=0.1)], torch.float32, {}),
}


def walks(recipe, dtype, options):
    weight = torch.nn.Parameter(torch.ones(512, 512, dtype=dtype))
    engine = gw.Optimizer([weight], recipe, backend="torch", **options)._engine
    route, *_ = Router(engine.store.traces.of(Variant()), "torch").routes(
        engine.table.params[0], None
    )
    return [route.walk(sweep.kernel) for sweep in route.plan.passes]


def wide_loop(sass):
    """The instructions of the shortest loop that has a wide load."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = ((at, re.search(r"BRA.* 0x([0-9a-f]+)", text)) for at, text in code)
    loops = (
        [re.sub(r"^@\S+ ", "", text).split()[0] for at, text in code if start <= at <= end]
        for end, jump in jumps
        if jump and (start := int(jump[1], 16)) < end
    )
    return min((loop for loop in loops if "LDG.E.128" in loop), key=len, default=[])


def describe(kernel, warps, capability):
    types = {"table": "*i64", "pointers": "*i64", "values": "*fp64", "inbox": "*fp64"}
    source = triton.compiler.ASTSource(kernel, {name: types[name] for name in kernel.arg_names})
    built = triton.compile(source, GPUTarget("cuda", capability, 32), jit.options(warps))
    ptx = built.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        command, beside = [tool, "-sass", "-res-usage", file.name], {"PATH": str(tool.parent)}
        usage = subprocess.check_output(command, text=True, env=beside)
    wide = r"\.global\S*\.(?:v4\.b32|v2\.b64)"
    return {
        "wide_loads": len(re.findall("ld" + wide, ptx)),
        "wide_stores": len(re.findall("st" + wide, ptx)),
        "approximate": len(re.findall(r"\b(?:div|sqrt)\.(?:approx|full)", ptx)),
        "flushing": len(re.findall(r"cvt\.rmi\.ftz", ptx)),
        "shared": built.metadata.shared,
        "wide_loop": wide_loop(usage),
        "local": len(re.findall(r"\.local", ptx)),
        "spilled": sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups())),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
    }


if __name__ == "__main__":
    capability = int(sys.argv[1])
    found = {
        name: [describe(jit.sweep_kernel(w), emit.warps(w), capability) for w in walks(*case())]
        for name, case in CASES.items()
    }
    found["scalars"] = [describe(jit.scalars_kernel(), scalars.WARPS, capability)]
    print(json.dumps(found))
