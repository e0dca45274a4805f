import importlib
import subprocess
import sys

import pytest

HOSTS = ("transformers", "accelerate", "lightning")


def test_no_host_is_imported_before_its_adapter():
    code = f"import sys, gradweld.integrations; assert not sys.modules.keys() & {HOSTS}"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize("host", HOSTS)
def test_a_missing_host_says_what_to_install(host, monkeypatch):
    for name in {host, *(name for name in sys.modules if name.startswith(f"{host}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"gradweld.integrations.{host}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"pip install --upgrade {host}"):
        importlib.import_module(f"gradweld.integrations.{host}")
