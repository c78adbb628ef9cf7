"""The wheel, and as much of the Dockerfile and docker-compose.yml as runs without a container engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme
import yaml

import replaybank as rb

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
README_CODE = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
TOKEN = "deployment-test"


def instructions(stage, keyword):
    """The arguments of each `keyword` line of a Dockerfile stage and the stages it is built on."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    found = re.search(rf"^FROM (\S+) AS {re.escape(stage)}\n(.*?)(?=^FROM |\Z)", text, re.DOTALL | re.MULTILINE)
    return instructions(found[1], keyword) + re.findall(rf"^{keyword} (.*)", found[2], re.MULTILINE) if found else []


def exec_form(stage, keyword):
    return [word for line in instructions(stage, keyword) for word in json.loads(line[line.index("[") :])]


def copied(stage):
    return [source for line in instructions(stage, "COPY") if "--from" not in line for source in line.split()[:-1]]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def output(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from only the files that the Dockerfile copies."""
    context = tmp_path_factory.mktemp("context")
    for source in copied("build"):
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, context / source)
    output(sys.executable, "-m", "hatchling", "build", "--target=wheel", cwd=context)
    (wheel,) = context.glob("dist/*.whl")
    return wheel


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The wheel's own files. The server's dependencies are large, so they are borrowed from this environment."""
    target = tmp_path_factory.mktemp("installed")
    output(*PIP, "install", "--no-deps", "--no-index", "--target", target, wheel)
    return target


class Container:
    """A compose service's command and variables, as a process on loopback with a directory for /data."""

    def __init__(self, name, installed, volume, **overrides):
        service = SERVICES[name]
        self.stage = service["build"]["target"]
        command = exec_form(self.stage, "ENTRYPOINT") + service.get("command", exec_form(self.stage, "CMD"))
        self.command = [word.replace("/opt/examples", str(ROOT / "examples")) for word in command]
        variables = dict(pair.split("=", 1) for line in instructions(self.stage, "ENV") for pair in shlex.split(line))
        for variable, value in service["environment"].items():
            variables[variable] = re.sub(
                r"\$\{\w+:-(.*)\}", r"\1", re.sub(r"\$\{REPLAYBANK_TOKEN:\?.*\}", TOKEN, value)
            )
        self.env = {variable: re.sub("^/data", str(volume), value) for variable, value in variables.items()}
        path = os.pathsep.join([str(installed / "bin"), str(Path(sys.executable).parent)])
        self.env |= {"PATH": path, "PYTHONPATH": str(installed), **overrides}
        self.process = None

    def start(self, *arguments):
        command = [*self.command, *arguments]
        self.process = subprocess.Popen(command, env=self.env, cwd="/", stdout=subprocess.PIPE, text=True)
        return self

    def serve(self):
        self.env |= {"REPLAYBANK_HOST": "127.0.0.1", "REPLAYBANK_PORT": "0"}
        self.url = re.search(r"https?://[\d.:]+", self.start().process.stdout.readline())[0]
        self.env["REPLAYBANK_PORT"] = str(urlsplit(self.url).port)
        return self

    def is_healthy(self):
        return run(*exec_form(self.stage, "HEALTHCHECK"), env=self.env).returncode == 0


@pytest.fixture
def container(installed, tmp_path_factory):
    containers = []
    volume = tmp_path_factory.mktemp("volume")

    def create(name, **overrides):
        containers.append(Container(name, installed, volume, **overrides))
        return containers[-1]

    yield create
    for process in filter(None, (each.process for each in containers)):
        with process:
            process.kill()


def test_without_extras_only_the_client_is_installed(wheel, client, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/replaybank"
    output(*PIP, "--python", python, "install", "--no-compile", wheel)
    packages = {package["name"] for package in json.loads(output(*PIP, "--python", python, "list", "--format=json"))}
    assert {"replaybank", "numpy"} <= packages
    assert not packages & {"fastapi", "gymnasium", "llvmlite", "numba", "pydantic", "torch", "uvicorn", "uvloop"}

    refused = run(command, "serve", "--port=0", cwd=tmp_path)
    assert refused.returncode == 1 and "'server' extra" in refused.stderr and "Traceback" not in refused.stderr
    code = "import replaybank as rb, sys; rb.connect(sys.argv[1]).create('slim', capacity=9).append({'n': [4, 2]})"
    output(python, "-c", code, client.url, cwd=tmp_path)
    assert client.buffer("slim").at(slice(None))["n"].tolist() == [4, 2]


def test_the_services_run_together(container):
    server = container("server").serve()
    assert server.is_healthy()
    with rb.connect(server.url) as stranger, pytest.raises(rb.Unauthorized):
        stranger.buffers()

    actor = container("actor", REPLAYBANK_URL=server.url).start()
    learner = container("learner", REPLAYBANK_URL=server.url).start("--updates=100", "--target=0")
    assert (learner.process.wait(240), actor.process.wait(240)) == (0, 0)
    assert "cartpole" in output("replaybank", "ls", "--url", server.url, env=server.env)
    cached = list(Path(server.env["REPLAYBANK_DATA_DIR"]).rglob("*.nbi"))
    assert cached, "compiled kernels belong on the volume, the only place that can be written"

    server.process.terminate()
    assert server.process.wait(60) == 0
    assert not server.is_healthy()


@pytest.mark.skipif(not README_CODE, reason="the README has no Python")
def test_the_readme_runs_on_the_wheel(container, tmp_path):
    server = container("server").serve()
    (tmp_path / "readme.py").write_text("\n".join(README_CODE))
    output("python", "readme.py", env=server.env | {"REPLAYBANK_URL": server.url}, cwd=tmp_path)


def test_the_health_check_follows_tls(container, tmp_path):
    trustme.CA().issue_cert("replay.example").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    server = container("server", REPLAYBANK_TLS_CERT=str(tmp_path / "cert.pem")).serve()
    assert server.url.startswith("https") and server.is_healthy()


def test_the_image_does_not_start_without_a_token(container):
    server = container("server", REPLAYBANK_TOKEN="")
    refused = run(*server.command, env=server.env)
    assert refused.returncode == 2 and "set REPLAYBANK_TOKEN" in refused.stderr


def test_ports_and_the_volume_agree_with_the_image(container):
    server = SERVICES["server"]
    port = container("server").env["REPLAYBANK_PORT"]
    assert instructions("server", "EXPOSE") == [port]
    assert server["ports"] == [f"${{REPLAYBANK_PUBLISH:-127.0.0.1:{port}}}:{port}"]
    assert server["volumes"] == [f"data:{server['environment']['REPLAYBANK_DATA_DIR']}"]
    for name in ("learner", "actor"):
        assert SERVICES[name]["environment"]["REPLAYBANK_URL"] == f"http://server:{port}"


@pytest.mark.parametrize("service", SERVICES.values(), ids=SERVICES)
def test_services_are_confined(service):
    assert service["read_only"] and service["environment"]["REPLAYBANK_TOKEN"].startswith("${REPLAYBANK_TOKEN:?")
    assert int(instructions(service["build"]["target"], "USER")[-1].split(":")[0]) != 0


def test_the_build_context_is_what_the_dockerfile_copies():
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(allowed) == sorted(copied("build") + copied("example"))
