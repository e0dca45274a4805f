"""What `help()` and an editor show: real arguments, and a docstring for every public name."""

import ast
import importlib
import inspect
import os
import pydoc
import subprocess
import sys
import textwrap
from itertools import pairwise
from pathlib import Path

import pytest

import gradweld as gw
from tests.recipe import public, stubs

TRANSFORMS = {name: t for module in stubs.MODULES for name, t in stubs.transforms(module).items()}


def help_text(thing):
    return pydoc.render_doc(thing, renderer=pydoc.plaintext)


def squeezed(text):
    # From Python 3.13 on, pydoc puts each argument of a long signature on its own line.
    return "".join(text.split())


def test_help_shows_the_arguments_that_the_decorator_adds():
    expected = """adamw(lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, *,
        amsgrad=False, maximize=False, lr_scale=1.0, cautious_decay=False, on=None)
        Adam with decoupled weight decay"""

    assert squeezed(expected) in squeezed(help_text(gw.adamw))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_help_ends_with_the_signature_and_the_docstring(name):
    transform = TRANSFORMS[name]
    expected = squeezed(f"{name}{inspect.signature(transform)}{transform.function.__doc__}")

    assert squeezed(help_text(transform)).endswith(expected)
    assert expected in squeezed(help_text(gw.compat if name in gw.compat.__all__ else gw))


def test_help_shows_a_users_own_rule():
    @gw.rule(lr=0.1)
    def signed(g, p, s, gain=2.0):
        """Steps by the gradient's sign."""
        return gain * gw.ops.sign(g)

    assert help_text(signed).splitlines()[2:] == [
        "signed(lr=0.1, gain=2.0, weight_decay=0, *, lr_scale=1.0, cautious_decay=False, on=None)",
        "    Steps by the gradient's sign.",
    ]


def test_a_transform_in_a_class_body_is_not_bound():
    class Config:
        rule = gw.adamw

    assert Config().rule is Config.rule is gw.adamw


@pytest.mark.parametrize("module", stubs.MODULES, ids=lambda module: module.__name__)
def test_the_stubs_are_up_to_date(module):
    assert stubs.path(module).read_text("utf-8") == stubs.stub(module), f"run {stubs.COMMAND}"


@pytest.mark.slow
def test_mypy_checks_calls_against_the_stubs():
    pytest.importorskip("mypy")
    usage = Path(__file__).with_name("typed_usage.py")

    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", usage],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"MYPYPATH": str(Path(gw.__file__).parents[1])},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("module", public.CORE + public.ADAPTERS)
def test_every_public_name_has_a_docstring(module):
    if not public.is_installed(module):
        pytest.skip("its host is not installed")
    module, missing = importlib.import_module(module), []

    for name in public.names(module):
        exported, _, member = name.partition(".")
        value = getattr(module, exported)
        if not (member_is_documented(value, member) if member else is_documented(value)):
            missing.append(name)

    assert module.__doc__
    assert not missing, f"no docstring: {', '.join(missing)}"


def is_documented(value):
    if inspect.isroutine(value) or inspect.ismodule(value):
        return bool(value.__doc__)
    # From the source, since a dataclass makes up a `__doc__` when it has none.
    return bool(ast.get_docstring(class_source(class_of(value))))


def member_is_documented(value, name):
    """A docstring from torch or a host does not count: it cannot say what an override changes."""
    for base in class_of(value).__mro__:
        if not base.__module__.startswith("gradweld"):
            continue
        member = vars(base).get(name)
        if inspect.isroutine(member) or isinstance(member, property):
            if member.__doc__:
                return True
        elif attribute_is_documented(class_source(base), name):
            return True
    return False


def attribute_is_documented(source, name):
    """By a string under its declaration. Editors show that, and do not show a comment."""
    for pair in pairwise(source.body):
        match pair:
            case (
                ast.AnnAssign(ast.Name(declared)) | ast.Assign([ast.Name(declared)]),
                ast.Expr(ast.Constant(str())),
            ) if declared == name:
                return True
    return False


def class_of(value):
    return value if inspect.isclass(value) else type(value)


def class_source(kind):
    return ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]
