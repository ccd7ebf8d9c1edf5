"""The manual's code runs, and its assertions hold.

A page's `sh` and `python` blocks run in order, in one directory and one namespace. A block with `title="NAME"` is
written to that file.
"""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    "README",
    "docs/index",
    "docs/extending",
    *sorted(f"docs/examples/{path.stem}" for path in ROOT.glob("docs/examples/*.md")),
]
# These options shorten the neural fits. The other pages run exactly as written.
FIT_OPTIONS = {
    "docs/index": "--model imode --steps 120",
    "docs/examples/classification": "--steps 120 --members 2",
    "docs/examples/glucose": "--steps 120 --members 2",
}
# These pages reuse the programs that their group compiles.
XDIST_GROUPS = {
    "docs/index": "titration",
    "docs/examples/classification": "test_classifier",
    "docs/examples/process": "test_state_space",
}
SKIPPED_COMMAND = re.compile(r"(uv|pip|jumpflow serve)\b")  # These install packages, or run until interrupted.
CODE_BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
SHELL_COMMAND = re.compile(r"^[^\n]*<<'EOF'\n.*?^EOF$|^[^\n]+", re.DOTALL | re.MULTILINE)  # A here-document or a line.


def run_shell_block(cli, code, fit_options):
    """Run `jumpflow` commands in this process, and any others in a shell."""
    for command in SHELL_COMMAND.findall(code.replace("\\\n", "")):
        if SKIPPED_COMMAND.match(command):
            continue
        if not command.startswith("jumpflow "):
            subprocess.run(command, shell=True, check=True)
            continue
        _, subcommand, *arguments = shlex.split(command, comments=True)
        status, _, stderr = cli(subcommand, *arguments, *(fit_options if subcommand == "fit" else []))
        assert status == 0, f"{command}\n{stderr}"


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=pytest.mark.xdist_group(XDIST_GROUPS.get(page, "test_docs"))) for page in PAGES]
)
def test_page_code_runs(cli, page):
    blocks = CODE_BLOCK.findall((ROOT / f"{page}.md").read_text("utf-8"))
    assert any("assert " in code for *_, code in blocks)
    namespace = {"__name__": "__main__"}
    for language, file_name, code in blocks:
        if file_name:
            Path(file_name).write_text(code, "utf-8")
        elif language == "python":
            exec(code, namespace)
        elif language == "sh":
            run_shell_block(cli, code, FIT_OPTIONS.get(page, "").split())
