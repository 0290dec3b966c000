"""Follow each guide as its reader would, with the commands and the Python in its Markdown."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomli
import user_files
from markdown_it import MarkdownIt
from nets import ROOT
from typer.testing import CliRunner

from quantkit import QuantkitError
from quantkit.cli import app

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [ROOT / "README.md", *GUIDES, ROOT / "docs/reference/python.md"]
BUNDLED_DEMO = ("calibration", "datasets.txt", "pyproject.toml")
# These set up Python, or belong to programs that are no part of the tests.
NOT_RUN = ("python3", "source", "yolo", "trtexec")
FILE_NAME = re.compile(r"# (\w+\.\w+)\n")
EXIT_STATUS = re.compile(r"# exits (\d)$")
MISSING_TOOLCHAIN = re.compile(r"Run (`make [\w-]+`)")


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        user_files.write_all()
    return folder


@pytest.fixture
def dask_scheduler(page, monkeypatch):
    if "$ADDRESS" not in page.read_text("utf-8"):
        yield
        return
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **local) as cluster:
        monkeypatch.setenv("ADDRESS", cluster.scheduler_address)
        yield


@pytest.mark.usefixtures("dask_scheduler")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_page_can_be_followed(page, readers_folder, monkeypatch):
    if "import torch" in page.read_text("utf-8"):
        pytest.importorskip("torch", reason="torch is no dependency; see benchmarks/in_pytorch.py")
    if (ROOT / "docs/examples" / page.stem).is_dir():
        pytest.skip("it needs pretrained models, and minutes; benchmarks/pipelines.py follows it")
    shutil.copytree(readers_folder, ".", dirs_exist_ok=True)
    if "datasets.txt" in page.read_text("utf-8"):
        for name in BUNDLED_DEMO:
            Path(name).symlink_to(ROOT / name)
    monkeypatch.delenv("QUANTKIT_NO_CACHE")
    monkeypatch.setenv("QUANTKIT_CACHE_DIR", str(readers_folder.parent / "manual-cache"))

    missing, names = [], {}
    blocks = code_blocks(page)
    assert {block.info for block in blocks} & {"sh", "python"}
    for block in blocks:
        if name := FILE_NAME.match(block.content):
            Path(name[1]).write_text(block.content)
        elif block.info == "python":
            exec(block.content, names)
        elif block.info == "sh":
            for line in commands_in(block):
                try:
                    run(line)
                except QuantkitError as error:
                    if not (goal := MISSING_TOOLCHAIN.search(str(error))):
                        raise
                    missing.append(f"`{line}` needs {goal[1]}")
    if missing:
        pytest.skip(f"the other commands passed, but {'; '.join(missing)}")


def test_the_chinese_readme_has_the_same_commands():
    def commands(name):
        blocks = [block for block in code_blocks(ROOT / name) if block.info == "sh"]
        return [shlex.split(line, comments=True) for each in blocks for line in commands_in(each)]

    assert commands("README.zh.md") == commands("README.md")


def code_blocks(page):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    assert not any(token.type == "code_block" for token in tokens), "An indented block is not run."
    return [token for token in tokens if token.type == "fence"]


def commands_in(block):
    return re.sub(r"\\\n *", "", block.content).splitlines()


def run(line):
    program, *arguments = shlex.split(os.path.expandvars(line), comments=True)
    if program == "quantkit":
        # In this process, because starting Python would take most of the time.
        result = CliRunner().invoke(app, with_globs(arguments), catch_exceptions=False)
        stated = EXIT_STATUS.search(line)
        assert result.exit_code == (int(stated[1]) if stated else 0), f"{line}\n{result.output}"
    elif program == "make":
        subprocess.run(["make", "--dry-run", "-C", ROOT, *arguments], check=True)
    elif program == "pip":
        project = tomli.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        extras = [f".[{extra}]" for extra in project["optional-dependencies"]]
        assert arguments[0] == "install"
        assert arguments[1] in (".", *extras)
    elif program not in NOT_RUN:
        subprocess.run([sys.executable if program == "python" else program, *arguments], check=True)


def with_globs(arguments):
    expanded = []
    for argument in arguments:
        is_glob = "*" in argument and not argument.startswith("/")
        expanded += sorted(map(str, Path().glob(argument))) if is_glob else [argument]
    return expanded
