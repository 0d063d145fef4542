"""Breaks a copy of the host in one way at a time, and shows the test that catches each.

cd tests && python -m support.mutations [WORD ...]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from support import ROOT

HOST = ROOT / "host/perdure_host"


class Mutation(NamedTuple):
    name: str
    file: str
    old: str
    new: str
    #: The rule that it breaks, and the file whose cases of that rule are run.
    rule: str
    tests: str


def _locate_cases(name):
    return f"conformance/perdure_conformance/cases/test_{name}.py"


# fmt: off
MUTATIONS = [
    Mutation("no commit before a write", "hostcalls/in_flight.py",
             "await journal.sync()", "pass", "O4", _locate_cases("replay")),
    Mutation("a reply before its commit", "agents/mailbox.py",
             "self._journal.after_commit(resolve_waiters)", "resolve_waiters(None)", "O4", _locate_cases("replay")),
    Mutation("no sync at a commit", "storage/sqlite.py",
             "synchronous = FULL", "synchronous = OFF", "O4", _locate_cases("disks")),
    Mutation("a failed commit is ignored", "storage/committer.py",
             "journal.apply_commit_result(error)", "journal.apply_commit_result(None)",
             "O4", _locate_cases("crashes")),
    Mutation("a write classed as a read", "capabilities/perdure/http.py",
             "Effect.WRITE_REMOTE if self.is_write else Effect.READ_REMOTE", "Effect.READ_REMOTE",
             "U8", _locate_cases("history")),
    Mutation("output repeated on replay", "hostcalls/recorder.py",
             "self.cursor.strip_recorded_output(data)", "data", "O5", _locate_cases("replay")),
    Mutation("a new key after a crash", "hostcalls/open_calls.py",
             "job, keys[start], cursor.retries", "job, keys[start][::-1], cursor.retries", "O6",
             _locate_cases("replay")),
    Mutation("keys without the incarnation", "hostcalls/keys.py",
             "[status.incarnation]", "[]", "O6", _locate_cases("replay")),
    Mutation("a fork with its source's keys", "agents/history.py",
             "os.urandom(16)", "source.status.incarnation", "O6", _locate_cases("replay")),
    Mutation("requests not compared on replay", "replay/cursor.py",
             "attempted.digest,", "recorded.digest,", "O7", _locate_cases("replay")),
    Mutation("results not compared on replay", "replay/cursor.py",
             " and recorded.result == attempted.result", "", "O7", _locate_cases("replay")),
    Mutation("a key reused with other arguments", "agents/mailbox.py",
             " or not _is_same_json(earlier.arguments, arguments)", "", "O8", _locate_cases("calls")),
    Mutation("no checksum on entries", "storage/history.py",
             "zlib.crc32(row.data, row.first) == row.checksum", "True", "O14", _locate_cases("storage")),
    Mutation("no checksum on blobs", "storage/history.py",
             "encoding.blob_key(key[:1], data) != key", "False", "O14", _locate_cases("storage")),
    Mutation("no checksum on compiled code", "disk.py",
             "_build_checksum_record(data, metadata) == record", "True", "O14", _locate_cases("disks")),
    Mutation("no lock on the data directory", "storage/sqlite.py",
             "self._locks.try_lock_directory(self._directory)", "True", "O15", _locate_cases("restarts")),
    Mutation("no fencing in PostgreSQL", "storage/postgres/schema.py",
             "IF NOT FOUND THEN RAISE", "IF FALSE THEN RAISE", "O15", "tests/stores"),
    Mutation("no read-only check on requests", "hostcalls/registry.py",
             "session.get_read_only_error(label)", "None", "S4", _locate_cases("contract")),
    Mutation("no read-only check on operations", "capabilities/perdure/operations.py",
             "if _EFFECTS[effect_name].writes else", "if False else", "S4", _locate_cases("contract")),
    Mutation("the wrong fallback order", "replay/status.py",
             "*reversed(self.snapshots)", "*self.snapshots", "S9", _locate_cases("snapshots")),
    Mutation("a fallback to before the baseline", "replay/status.py",
             "*origin, self.baseline]", "*origin, self.baseline, 0]", "S10", _locate_cases("updates")),
    Mutation("snapshots kept across an update", "replay/status.py",
             "self.revision, self.snapshots, self.origin = entry.to, [], 0", "self.revision = entry.to",
             "U6", _locate_cases("updates")),
    Mutation("a fresh retry budget after a crash", "hostcalls/open_calls.py",
             "cursor.retries.get(start, ())", "()", "D3", _locate_cases("retries")),
    Mutation("an operation's files lost on replay", "capabilities/perdure/operations.py",
             "session.tree.apply_changes(end.files)", "pass", "D4", _locate_cases("operations")),
]
# fmt: on


def apply_mutation(mutation):
    source = (HOST / mutation.file).read_text(encoding="utf-8")
    assert source.count(mutation.old) == 1, f"{mutation.file} has changed; bring {mutation.name!r} up to date"
    return source.replace(mutation.old, mutation.new)


def _run_pytest(directory, *arguments):
    """With the host in `directory`. It also comes first in each process that a test starts."""
    path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-xq", "-rf", "--tb=no", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)


def _find_failing_test(mutation, directory):
    """The first test that fails with the mutation, if it passes without."""
    copy = directory / HOST.name / mutation.file
    copy.write_text(apply_mutation(mutation), encoding="utf-8")
    broken = _run_pytest(directory, f"--rule={mutation.rule}", mutation.tests)
    shutil.copy(HOST / mutation.file, copy)
    failed = re.search(r"^FAILED (.*?)(?: - .*)?$", broken.stdout, re.M)
    return failed[1] if failed and _run_pytest(directory, failed[1]).returncode == 0 else None


def main(words):
    chosen = [mutation for mutation in MUTATIONS if not words or any(word in mutation.name for word in words)]
    caught = 0
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(HOST, Path(directory, HOST.name))
        for mutation in chosen:
            catcher = _find_failing_test(mutation, Path(directory))
            caught += catcher is not None
            print(f"{mutation.name:<38}{mutation.rule:<5}{(catcher or 'NOT CAUGHT').split('/', 3)[-1]}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    return int(not chosen or caught < len(chosen))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
