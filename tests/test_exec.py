"""`perdure exec`, with a real command component, real pipes and SIGKILL."""

import contextlib
import fcntl
import hashlib
import os
import random
import signal
import subprocess
import sys
import termios
import zlib
from importlib.metadata import version
from pathlib import Path

import pytest
import wasmtime

from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until
from perdure_host.settings import load_settings

SOURCES = Path(__file__).parent / "commands"
PIPE = subprocess.PIPE


@pytest.fixture(scope="module")
def script():
    """Built by plain componentize-py, and kept until its sources change."""
    sources = [(SOURCES / name).read_bytes() for name in ("command.wit", "script.py")]
    key = hashlib.sha256(repr([version("componentize-py"), sources]).encode()).hexdigest()[:16]
    built = load_settings().cache_dir / "tests" / key / "script.wasm"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        tool = [sys.executable, "-c", "import componentize_py; componentize_py.script()"]
        arguments = ["-d", "command.wit", "-w", "wasi:cli/script@0.2.0", "componentize", "script", "-o", partial]
        subprocess.run([*tool, *arguments], cwd=SOURCES, check=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
        # Two builds differ, and another worker may already be running its own.
        with contextlib.suppress(FileExistsError):
            built.hardlink_to(partial)
        partial.unlink()
    return built


@pytest.fixture
def start(perdure, script):
    """Starts the script with some code. Its streams are unbuffered pipes unless given."""
    started = []

    def start(code, *options, stdin=PIPE, stdout=PIPE):
        command = [sys.executable, "-m", "perdure_host", "exec", *options, script, "--", code]
        started.append(subprocess.Popen(command, 0, None, stdin, stdout, PIPE, cwd=perdure.directory, env=perdure.env))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def finish(process, given=None, status=0):
    stdout, stderr = process.communicate(given, timeout=TIMEOUT_SECONDS)
    assert process.returncode == status, stderr
    return stdout, stderr


def kill(process):
    process.kill()
    return finish(process, status=-signal.SIGKILL)[0]


def test_streams_arguments_and_status_are_the_commands(perdure, script, start, data):
    code = "out = sys.stdout.buffer; out.write(sys.stdin.buffer.read()[::-1]); out.flush()\n"
    code += "os.write(2, b'\\x1b[1m\\xff'); os._exit(1)"
    given = random.Random(0).randbytes(300_000)
    assert finish(start(code), given, status=1) == (given[::-1], b"\x1b[1m\xff")

    (perdure.directory / "in é.txt").write_text("shipped")
    code = "print(sys.argv[0], sys.argv[2:], dict(os.environ), open('/in').read(), flush=True)"
    done = perdure("exec", script, "--env", "A=b=c", "--files", "in é.txt:/in", "--", code, "--data", "é ü", "")
    assert (done.stdout, done.stderr) == ("script.wasm ['--data', 'é ü', ''] {'A': 'b=c'} shipped\n", "")
    assert list((data / "commands").iterdir()) == []


def test_a_killed_command_continues_and_a_finished_one_starts_from_the_beginning(start):
    code = """
drawn = random.random(), time.time()
open('/kept', 'w').write(repr(drawn))
print(drawn, flush=True)
time.sleep(0.2)
print('slept', flush=True)
input()
print(open('/kept').read(), flush=True)
"""
    first = start(code)
    drawn = first.stdout.readline()
    assert first.stdout.readline() == b"slept\n"
    assert kill(first) == b""
    assert finish(start(code), b"\n") == (drawn, b"")
    again = finish(start(code), b"\n")[0].splitlines(keepends=True)
    assert again[0] == again[2] != drawn


def test_ctrl_c_stops_it_and_a_sleep_that_has_passed_is_not_repeated(perdure, script, start):
    code = "print('asleep', flush=True); time.sleep(3600); print('awake', flush=True)"
    first = start(code)
    assert first.stdout.readline() == b"asleep\n"
    first.send_signal(signal.SIGINT)
    assert finish(first, status=-signal.SIGINT) == (b"", b"")
    later = "import time; now = time.time_ns; time.time_ns = lambda: now() + 3600 * 10**9"
    program = f"{later}; from perdure_host.__main__ import run_program; run_program()"
    command = [sys.executable, "-c", program, "exec", script, "--", code]
    assert subprocess.check_output(command, env=perdure.env, timeout=TIMEOUT_SECONDS) == b"awake\n"


def test_no_output_is_lost_or_repeated_whenever_it_is_killed(start):
    code = """
for number in range(3000):
    print(number, 'x' * 200, flush=True)
    if number % 10 == 0:
        time.sleep(0.0001)
"""
    output = b""
    for size in [1, 30_000, 70_000, 100_000]:
        process, expected = start(code), len(output) + size
        while len(output) < expected:
            output += process.stdout.read(expected - len(output)) or pytest.fail("the command ended early")
        # It is killed while it blocks on a full pipe, with output in the oplog that has not been displayed.
        wait_until_full(process.stdout)
        output += kill(process)
    output += finish(start(code))[0]
    assert output.decode() == "".join(f"{number} {'x' * 200}\n" for number in range(3000))


def wait_until_full(pipe):
    sizes = []

    def is_pipe_full():
        sizes.append(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
        return int.from_bytes(sizes[-1], sys.byteorder) > 8192 and sizes[-20:] == sizes[-1:] * 20

    wait_until(is_pipe_full)


LINES = "for line in sys.stdin: print(line.upper(), end='', flush=True)"


@pytest.mark.parametrize(
    ("given", "shown"), [(b"three\n", b"THREE\n"), (b"one\ntwo\nthree\n", b"THREE\n"), (b"one\n", b"ONE\n")]
)
def test_input_continues_from_a_pipe_that_continues_or_starts_again(start, given, shown):
    first = start(LINES)
    for line in [b"one\n", b"two\n"]:
        first.stdin.write(line)
        assert first.stdout.readline() == line.upper()
    assert kill(first) == b""
    assert finish(start(LINES), given) == (shown, b"")


def test_input_continues_in_the_same_file_and_another_file_is_refused(start, tmp_path):
    code = """
data = sys.stdin.buffer.read(100_000)
for _ in range(60): print('.' * 4000, flush=True); time.sleep(0.0001)
print(zlib.crc32(data + sys.stdin.buffer.read()), flush=True)
"""
    content = random.Random(0).randbytes(500_000)
    (tmp_path / "same").write_bytes(content)
    (tmp_path / "other").write_bytes(content[::-1])

    def open_as_stdin(name, *options):
        with (tmp_path / name).open("rb") as file:
            return start(code, *options, stdin=file)

    for name, options, expected in [("same", [], content), ("other", ["--fresh"], content[::-1])]:
        first = open_as_stdin("same")
        first.stdout.read(1)
        kill(first)
        assert b"--fresh" in finish(open_as_stdin("other"), status=1)[1]
        assert int(finish(open_as_stdin(name, *options))[0].split()[-1]) == zlib.crc32(expected)


async def test_commands_run_beside_a_host_and_each_other_but_not_twice(world, start):
    await world.start()
    upper = start(LINES)
    upper.stdin.write(b"one\n")
    assert upper.stdout.readline() == b"ONE\n"
    assert b"the same command is running" in finish(start(LINES), status=1)[1]
    assert finish(start("print('two', flush=True)", stdout=upper.stdin)) == (None, b"")
    assert finish(upper) == (b"TWO\n", b"")


def test_a_closed_pipe_stops_the_command_and_loses_nothing(start):
    code = "print(input(), flush=True)"
    first = start(code)
    first.stdout.close()
    assert finish(first, b"kept\n", status=128 + signal.SIGPIPE)[1] == b""
    assert finish(start(code)) == (b"kept\n", b"")


def test_a_trap_ends_the_command(start, data):
    stdout, stderr = finish(start("print('before', flush=True); os.abort()"), status=134)
    assert stdout == b"before\n" and b"trapped" in stderr and b"Traceback" not in stderr
    assert list((data / "commands").iterdir()) == []


def test_the_exit_status_may_be_any_number(perdure):
    text = """(component
      (import "wasi:cli/exit@0.2.3" (instance $exit (export "exit-with-code" (func (param "status-code" u8)))))
      (core func $exit (canon lower (func $exit "exit-with-code")))
      (core module $main
        (import "wasi" "exit" (func $exit (param i32)))
        (func (export "run") (result i32) (call $exit (i32.const 42)) (i32.const 0)))
      (core instance $main (instantiate $main (with "wasi" (instance (export "exit" (func $exit))))))
      (func $run (result (result)) (canon lift (core func $main "run")))
      (instance $run (export "run" (func $run)))
      (export "wasi:cli/run@0.2.3" (instance $run)))"""
    (perdure.directory / "exit.wasm").write_bytes(wasmtime.wat2wasm(text))
    assert perdure("exec", "exit.wasm", status=42).stderr == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(module)", "not a WebAssembly component"),
        ("(component)", "wasi:cli/run"),
        ('(component (import "acme:time/travel" (instance (export "go" (func)))))', "acme:time/travel#go"),
    ],
)
def test_what_is_no_command_is_refused(perdure, data, text, message):
    (perdure.directory / "bad.wasm").write_bytes(wasmtime.wat2wasm(text))
    assert message in perdure("exec", "bad.wasm", status=2).stderr
    assert list((data / "commands").iterdir()) == []
