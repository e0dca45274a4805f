"""What MkDocs does to the pages, which are written to read as plain Markdown."""

import re
from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    text = (Path(config.docs_dir).parent / "CHANGELOG.md").read_text("utf-8")
    files.append(File.generated(config, "changelog.md", content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown, **_):
    # These titles only tell the tests which blocks not to run.
    return re.sub(r'(?m)^```python title="\w+"$', "```python", markdown)
