"""Other processors than this one, and a machine on which llvmlite does not work."""

import platform
import re

import llvmlite.binding as llvm
import pytest
import torch

import gradweld as gw
from gradweld.compiler.lower.llvm import emit, jit
from tests.models import assert_same_change, flat, make_parameters, set_gradients
from tests.processes import run_script
from tests.recipes import RECIPES, every_op

# Between them: every op, every codec, flat and tiled walks, and both widths of arithmetic.
CASES = {
    "fp32": lambda: (RECIPES["clip_adamw_ema"](), torch.float32, {}),
    "fp64 units": lambda: (
        [gw.centralize(dim=1), gw.adafactor(), gw.sparse(0.5)],
        torch.float64,
        {},
    ),
    "every op": lambda: ([every_op(lr=0.1)], torch.float32, {}),
    "bf16": lambda: ([gw.adamw(lr=0.1)], torch.bfloat16, {"state_dtype": torch.bfloat16}),
    "fp16": lambda: ([gw.sgd(lr=0.5)], torch.float16, {}),
    "fp16 exact": lambda: ([gw.sgd(lr=0.5)], torch.float16, {"rounding": "exact"}),
    "bf16 exact, int8": lambda: (
        [gw.sgd(lr=0.5, momentum=0.5)],
        torch.bfloat16,
        {"state_dtype": torch.int8, "rounding": "exact"},
    ),
}
# Each with a register that only its vector instructions have, and one that it must not use.
TARGETS = {
    "AVX-512": (jit.Target("x86_64-unknown-linux-gnu", "skylake-avx512"), r"%zmm\d", None),
    "x86-64": (jit.Target("x86_64-unknown-linux-gnu", "x86-64"), r"%xmm\d", r"%[yz]mm\d"),
    "AArch64": (jit.Target("aarch64-unknown-linux-gnu", "generic"), r"v\d+\.(4s|2d)", None),
    "Apple": (jit.Target("arm64-apple-darwin", "apple-m1"), r"\.(4s|2d)", None),
}


def trained(case, backend):
    recipe, kind, options = CASES[case]()
    parameters = make_parameters([(20, 300), (37,)], kind)
    opt = gw.Optimizer(parameters, recipe, backend=backend, **options)
    start = flat(parameters)
    for seed in range(2):
        set_gradients(parameters, seed)
        opt.step()
    return parameters, start


def assert_compiles(case, targets, monkeypatch):
    walks, compile = set(), jit.compile
    monkeypatch.setattr(jit, "compile", lambda *args: walks.add(args[0]) or compile(*args))
    trained(case, "llvm")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assert walks
    for target, wanted, unwanted in map(TARGETS.get, targets):
        for walk in walks:
            module = llvm.parse_assembly(emit.module(walk))
            module.triple = target.triple
            assembly = jit.machine(target).emit_assembly(module)
            assert re.search(wanted, assembly), target
            assert not (unwanted and re.search(unwanted, assembly)), target
            # Helpers of the compiler's run-time library, such as __truncsfhf2, may be absent.
            assert not re.search(r"\b__+[a-z]+[sdhbt][fi]\d\b", assembly), target


@pytest.mark.parametrize("case", ["fp32", "fp16", "every op"])
def test_kernels_compile_to_the_vectors_of_other_processors(case, monkeypatch):
    assert_compiles(case, ["AVX-512", "x86-64", "AArch64"], monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_all_kinds_of_kernel_do(case, monkeypatch):
    assert_compiles(case, TARGETS, monkeypatch)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs x86-64 code")
@pytest.mark.parametrize("case", CASES)
def test_plain_x86_64_kernels_match_the_torch_back_end(case, monkeypatch):
    """`pytest --cpu x86-64` runs the whole suite on these."""
    target = jit.Target(jit.host().triple, "x86-64")
    monkeypatch.setattr(jit, "host", lambda: target)

    assert_like_torch(case)


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="runs AArch64 code")
@pytest.mark.parametrize("case", CASES)
def test_aarch64_kernels_match_the_torch_back_end(case):
    """`make test-aarch64` runs this under emulation."""
    assert_like_torch(case)


def assert_like_torch(case):
    (parameters, start), (reference, _) = trained(case, "llvm"), trained(case, "torch")

    # The noise is the same, but a last bit of fp32 may still tip a rare 16-bit rounding.
    narrow = reference["p0"].itemsize == 2
    assert_same_change(parameters, reference, start, 1e-3 if narrow else None)


BREAKAGES = {
    "absent": 'sys.modules["llvmlite"] = None',
    "no executable memory": "import llvmlite.binding as b; b.check_jit_execution = refuse",
    "cannot compile": "import llvmlite.binding as b; b.parse_assembly = refuse",
}


@pytest.mark.parametrize(
    "breakage", [pytest.param(b, marks=[pytest.mark.slow] * (b != "absent")) for b in BREAKAGES]
)
@pytest.mark.lengthy
def test_without_llvmlite_the_torch_back_end_takes_over_with_one_warning(breakage):
    script = """
        import sys, warnings

        def refuse(*_):
            raise OSError("refused")

        exec(sys.argv[1])
        import pytest, torch, gradweld as gw
        from tests.models import assert_identical, make_net, snapshot, train
        from tests.recipes import RECIPES

        def run(name, **options):
            model = make_net(torch.float32)
            opt = gw.Optimizer(model, RECIPES[name](), **options)
            train(model, opt, 2)
            assert "llvmlite is unusable" in opt.explain() or options
            return snapshot(model, opt)

        with warnings.catch_warnings(record=True, action="always") as caught:
            for name in ("clip_adamw_ema", "user_written"):
                assert_identical(run(name), run(name, backend="torch"))
            with pytest.raises(gw.RecipeError, match="llvmlite is unusable"):
                run("sgd", backend="llvm")
        for warning in caught:
            print(warning.message)
    """

    (warning,) = run_script(script, BREAKAGES[breakage]).splitlines()

    assert "slower torch back end: llvmlite is unusable" in warning
