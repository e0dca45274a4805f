"""Only `torch_private.py` uses private names of torch's, and it says so when one is gone."""

import ast
from pathlib import Path

import pytest
import torch

import gradweld as gw
from gradweld.interop import torch_private
from tests.models import make_parameters, set_gradients, unchanged

SOURCE = Path(gw.__file__).parent
# Public in Python, in spite of their underscore.
OF_PYTHON = {"_asdict", "_exit", "_fields", "_replace"}
# It reads the attributes of gradweld's own older classes out of pickles.
EXEMPT = {"interop/torch_private.py", "engine/pickles/legacy.py"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name.strip("_").isidentifier()


def defined_in(tree):
    """The names that a module gives to its functions, classes and attributes."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
            case ast.keyword(str(name)):
                yield name


def used_in(tree, inherited):
    """The names of attributes and imports, also those that are written as strings."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name) if name in inherited:
                pass
            case ast.Attribute(attr=name) | ast.Constant(str(name)):
                yield from name.split(".")
            case ast.alias(name) | ast.ImportFrom(str(name)):
                yield from name.split(".")


def torch_names():
    """The private attributes of the objects of torch's that gradweld meets."""
    weight = torch.ones(1, requires_grad=True)
    things = torch, weight, weight.untyped_storage(), torch.nn.Module(), torch.optim.SGD([weight])
    return {name for thing in things for name in dir(thing) if is_private(name)}


def suspects(sources):
    """Private names that gradweld does not define, or that torch has too and the file does not."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    defined = {path: set(defined_in(tree)) for path, tree in trees.items()}
    anywhere, of_torch = set().union(*defined.values()), torch_names()
    own = anywhere - of_torch | OF_PYTHON
    found = set()
    for path, tree in trees.items():
        names = set(filter(is_private, used_in(tree, anywhere))) - own - defined[path]
        # The adapters also use private names of their hosts, which are not torch.
        names &= of_torch if path.startswith("integrations/") else names
        found |= {f"{path}: {name}" for name in names}
    return found


def test_no_other_module_uses_a_private_name_of_torch():
    paths = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}

    found = suspects({name: path.read_text() for name, path in paths.items() if name not in EXEMPT})

    # These are of Python, IPython and OpenMP, and three strings of our own.
    others = {"_has_begun", "_signal", "_repr_png_", "__kmpc_", "_product", "_first_groups"}
    assert {each for each in found if each.split()[1] not in others} == set()


@pytest.mark.parametrize(
    "line",
    [
        "torch._C._increment_version(x)",
        "from torch.utils import _pytree",
        "from torch.distributed.tensor._utils import f",
        "unit._partial_reduce_output = None",
        "getattr(tensor, '_local_tensor', None)",
        "gradient._version",
        "self._optimizer_step_pre_hooks",
    ],
)
def test_the_search_finds_each_way_of_using_one(line):
    assert suspects({"user.py": line, "other.py": "self._version = 0"})


def test_a_name_that_is_gone_is_a_clear_error_before_any_write(monkeypatch):
    parameters = make_parameters([(5,), (7,)])
    opt = gw.Optimizer(parameters, [gw.adamw()], backend="torch")
    set_gradients(parameters, 0)
    opt.step()
    monkeypatch.delattr(torch, "_foreach_copy_")

    with unchanged(parameters, opt), pytest.raises(gw.RecipeError) as raised:
        opt.step()

    assert f"torch {torch.__version__} lacks" in str(raised.value)
    assert "_foreach_copy_" in str(raised.value)


def test_an_attribute_that_torch_would_ignore_is_not_set():
    class Schedule:
        pass

    with pytest.raises(gw.RecipeError, match="_loss_fn"):
        torch_private.set_schedule_loss(Schedule(), sum)


def test_without_the_profilers_flag_a_step_still_runs_its_hooks(monkeypatch):
    parameters, calls = make_parameters([(5,)]), []
    opt = gw.Optimizer(parameters, [gw.sgd(lr=0.1)])
    monkeypatch.delattr(torch._C._autograd, "_profiler_enabled")
    set_gradients(parameters, 0)

    opt.step()
    opt.register_step_post_hook(lambda *_: calls.append(1))
    opt.step()

    assert (opt.report.updates, calls) == (2, [1])
