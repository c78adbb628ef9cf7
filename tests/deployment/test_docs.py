"""Runs the code in the docs. A block whose fence has a second word, like `python sketch`, is not a whole program."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from replaybank.protocol.schema.usual_names import usual_role

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(command, client, directory):
    environment = os.environ | {"REPLAYBANK_URL": client.url, "no_proxy": "*"}
    result = subprocess.run(command, env=environment, cwd=directory, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks(page, client, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run([sys.executable, "page.py"], client, tmp_path)


def test_the_curl_session(client, tmp_path):
    (session,) = [block for block in blocks(ROOT / "docs/protocol.md", "sh") if "curl" in block]
    output = run(["bash", "-euo", "pipefail", "-c", session], client, tmp_path)
    assert '"applied":1' in output and '"reward":[' in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_roles_table_names_only_what_is_recognised():
    table = (ROOT / "docs/episodes.md").read_text().split("## Roles")[1].split("\n\n")[2]
    checked = 0
    for row in table.splitlines()[2:]:
        role, _, others = (cell.strip(" `") for cell in row.split("|")[1:4])
        if role != "next":
            for name in re.findall(r"`([\w()]+)`", "`" + re.split(";| beside ", others)[0].rstrip("`") + "`"):
                assert {usual_role(name.replace("(s)", ending)) for ending in ("", "s")} == {role}, name
                checked += 1
    assert checked > 30
