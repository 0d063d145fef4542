"""The vendors' servers and the apps, which all tests in this directory share because each takes a minute to build."""

import contextlib
import shutil
from pathlib import Path

import pytest

from perdure_conformance.peers import create_certificates
from support import EXAMPLES
from support.vendors import SECRETS, VendorServer

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "libraries"
# The apps' module-level clients have these ports, so with the same ports a later run finds its build in the cache.
PREFERRED_PORTS = {"http": 18941, "https": 18942}
OFFLINE_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
}


def create_server(context, preferred_port):
    try:
        return VendorServer(context, preferred_port)
    except OSError:
        return VendorServer(context)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return create_certificates(tmp_path_factory.mktemp("libraries") / "authority")


@pytest.fixture(scope="session")
def vendors(certificates):
    """The servers, by scheme."""
    contexts = {"http": None, "https": certificates[1]}
    with contextlib.ExitStack() as stack:
        yield {
            scheme: stack.enter_context(create_server(contexts[scheme], port))
            for scheme, port in PREFERRED_PORTS.items()
        }


@pytest.fixture(scope="session")
def app_directory(vendors, tmp_path_factory):
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path_factory.mktemp("libraries") / "app")
    for name in "assistant.py", "refunds.py":
        shutil.copy(EXAMPLES / name, directory)
    urls = {scheme: server.url for scheme, server in vendors.items()}
    (directory / "vendor_urls.py").write_text(f"URLS = {urls!r}\n")
    return directory


@pytest.fixture
def deploy_app(world, app_directory, certificates, set_host_variable):
    set_host_variable("SSL_CERT_FILE", str(certificates[0]))

    async def deploy(name, **env):
        revision = await world.deploy(app_directory / name, env=OFFLINE_ENVIRONMENT | env)
        for name, value in SECRETS.items():
            await world.admin.set_secret(name, value, ["127.0.0.1"])
        return revision

    return deploy
