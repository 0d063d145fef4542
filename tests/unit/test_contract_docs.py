"""The JSON in docs/wit.md is what the host takes, and the page covers the WIT."""

import re

import msgspec

from perdure_host.replay.retries import Rule
from perdure_host.revisions.manifest import AgentType, Manifest, Method, Parameter, parse_manifest
from support import ROOT

PAGE = (ROOT / "docs/wit.md").read_text(encoding="utf-8")
WIT = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "wit").glob("*.wit"))


def test_the_examples_are_valid():
    rule, manifest = re.findall(r"```json\n(.*?)```", PAGE, re.S)
    assert msgspec.json.decode(rule, type=Rule).policy.count == 5
    assert parse_manifest(manifest).agents[0].get_method("read").query


def test_each_interface_export_and_manifest_member_is_named():
    interfaces = set(re.findall(r"^\s+import ([\w-]+);", WIT, re.M))
    exports = re.findall(r"([\w-]+): func", re.search(r"^interface guest \{.*?^\}", WIT, re.M | re.S)[0])
    members = [name for struct in (Manifest, AgentType, Method, Parameter) for name in struct.__struct_fields__]
    assert interfaces and exports
    assert [name for name in (*interfaces, *exports, *members) if not re.search(rf"[`.]{name}[`.[]", PAGE)] == []
