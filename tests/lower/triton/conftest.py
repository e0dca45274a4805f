from importlib.util import find_spec

# Importing Triton here would come before the choice between interpreting and compiling.
collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]
