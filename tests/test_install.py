"""The package as a user gets it: installed from a wheel or a git URL, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual.test_pages import ROOT, RUN, python_blocks

# Without the user's own git settings, such as signing, or those of a hook that runs the tests.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
ENVIRONMENT |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
ENVIRONMENT["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def run(*command, cwd, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=source)
    (built,) = (source / "dist").glob("gradweld-*-py3-none-any.whl")
    return built


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Start"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


def files(package):
    found = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in found if path.is_file()}


@pytest.mark.sampled
@pytest.mark.parametrize("requirement", [wheel, git_url])
@pytest.mark.lengthy
def test_an_install_runs_the_readmes_first_example(requirement, tmp_path):
    # A copy, since this tree may have no git repository, or changes that are not committed.
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    example = next(code for label, code in python_blocks(ROOT / "README.md") if label == RUN)
    work.mkdir()
    (work / "first.py").write_text(f"{example}\nimport gradweld\nprint(gradweld.__file__)", "utf-8")

    install = [*PIP, "install", *OFFLINE, "--target", site]
    run(*install, requirement(source), cwd=work)
    output = run(sys.executable, "first.py", cwd=work, PYTHONPATH=str(site))

    assert Path(output.splitlines()[-1]).samefile(site / "gradweld" / "__init__.py")
    assert files(site / "gradweld") == files(source / "src" / "gradweld")
