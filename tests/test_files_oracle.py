"""The same random file calls give the same results and errors here as under wasmtime's own WASI."""

import functools
import json
import random

import pytest
import wasmtime
from wasmtime import component

from perdure_conformance.world import GUESTS
from perdure_host import build
from perdure_host.settings import load_settings
from perdure_host.wasm import capi

APP = "files/app.py"
SEEDS = range(25)
# The quicker of wasmtime's compilers, which its Python package has no name for.
WINCH = 2
NAMES = ["a", "a", "b", "b", "c", "tmp", "tmp", "é ü"]
ODD_NAMES = [".", "..", "", "n" * 255, "n" * 256]
OPEN_FLAGS = ["O_CREAT", "O_CREAT", "O_EXCL", "O_TRUNC", "O_APPEND", "O_NOFOLLOW", "O_DIRECTORY"]
SIZES = [0, 1, 7, 4096, 5000, 65535, 65536, 70000]

# Inode numbers, the size and link count of a directory, and the present time are each system's own.
PRELUDE = [
    "(fds := [os.open('/tmp', os.O_RDONLY) for _ in range(4)]) and None",
    "(show := lambda s: s.st_mode if s.st_mode >> 12 == 4 else (s.st_mode, s.st_size, s.st_nlink)) and None",
    "(keep := lambda slot, fd: (os.close(fds[slot]), fds.__setitem__(slot, fd))) and None",
    "(runs := lambda data: (len(data), __import__('zlib').crc32(data))) and None",
]
LIST_TREE = (
    "sorted((directory, name, show(os.lstat(path := f'{directory}/{name}')), "
    "os.path.isfile(path) and runs(Path(path).read_bytes())) "
    "for directory, directories, files in os.walk('/') for name in directories + files)"
)
ANSWERS = {"principal": '{"tag":"anonymous"}', "agent-id": 'Shell("oracle")'}
# Declining direct transfers makes the guest use wasmtime's streams.
ANSWERS |= dict.fromkeys(["read-file", "write-file", "write-output"], -1) | {"attach-file": None}


def random_call(rng):
    def generate_path():
        count = rng.choice([1, 1, 1, 1, 2, 2, 3])
        names = [rng.choice(ODD_NAMES if rng.random() < 0.06 else NAMES) for _ in range(count)]
        return "/".join(names) + "/" * (rng.random() < 0.06)

    p, q, target = repr("/" + generate_path()), repr("/" + generate_path()), repr(generate_path() or ".")
    slot, size, offset = rng.randrange(4), rng.choice(SIZES), rng.choice(SIZES)
    fd, data = f"fds[{slot}]", f"bytes([{rng.randrange(1, 256)}]) * {size}"
    flags = [rng.choice(["O_RDONLY", "O_WRONLY", "O_RDWR", "O_RDWR"]), *rng.sample(OPEN_FLAGS, rng.randrange(3))]
    flags = " | ".join(f"os.{flag}" for flag in flags)
    seek = f"os.lseek({fd}, 3, os.SEEK_SET), os.lseek({fd}, {offset}, os.SEEK_SET)"
    follow = f"follow_symlinks={rng.random() < 0.5}"
    return rng.choice(
        [
            f"keep({slot}, os.open({p}, {flags}))",
            f"keep({slot}, os.open({p}, {flags}))",
            f"keep({slot}, os.open({target}, {flags}, dir_fd=fds[{rng.randrange(4)}]))",
            f"Path({p}).write_bytes({data})",
            f"runs(open({p}, 'rb').read())",
            # Under wasmtime a stream that has met an error or the end stays closed until a seek moves it.
            f"({seek}, os.write({fd}, ({data})[:4000]), os.write({fd}, b'more'))",
            f"({seek}, runs(open({fd}, 'rb', closefd=False).read()))",
            f"os.pwrite({fd}, ({data})[:4000], {offset})",
            # A `pread` that fails corrupts the heap of the guest's libc, under any host.
            f"[runs(os.pread(f.fileno(), {min(size, 4000)}, {offset})) for f in [open({p}, 'rb')]]",
            f"os.ftruncate({fd}, {size})",
            f"os.fsync({fd})",
            f"show(os.fstat({fd}))",
            f"os.path.samestat(os.fstat({fd}), os.stat({p}))",
            f"show(os.stat({p}, {follow}))",
            f"show(os.stat({target}, dir_fd={fd}))",
            f"os.mkdir({p})",
            f"os.mkdir({p})",
            f"os.mkdir({target}, dir_fd={fd})",
            f"os.rmdir({p})",
            f"os.unlink({p})",
            f"os.unlink({p})",
            # Wasmtime lets a file be renamed to `name/`. POSIX and Perdure refuse that.
            f"os.rename({p}, {q}.rstrip('/'))",
            f"os.rename({p}, {q}.rstrip('/'))",
            f"os.link({p}, {q})",
            f"os.symlink({target}, {p})",
            f"os.readlink({p})",
            f"sorted(os.listdir({p}))",
            f"os.utime({p}, ns=({size}, {offset}), {follow}) or os.stat({p}, {follow}).st_mtime_ns",
            f"shutil.rmtree({p})" if rng.random() < 0.3 else f"os.path.exists({p})",
        ]
    )


def generate_program(seed):
    rng = random.Random(seed)
    return [*PRELUDE, *(random_call(rng) for _ in range(300)), LIST_TREE]


def answer_host_call(name, store, *arguments):
    for argument in arguments:
        if isinstance(argument, component.ResourceAny):
            argument.drop(store)
    return ANSWERS[name]


class Oracle:
    """Runs the Shell agent with no Perdure host, on a real directory."""

    def __init__(self, engine, compiled):
        self.engine, self.compiled = engine, compiled
        self.linker = component.Linker(engine)
        self.linker.add_wasip2()
        for interface, extern in compiled.type.imports(engine).items():
            if interface.startswith("perdure:"):
                with self.linker.root() as root, root.add_instance(interface) as scope:
                    for name, member in extern.ty.exports(engine).items():
                        if isinstance(member.ty, component.FuncType):
                            scope.add_func(name, functools.partial(answer_host_call, name))

    def run(self, directory, expressions):
        (directory / "tmp").mkdir(parents=True)
        wasi = wasmtime.WasiConfig()
        wasi.preopen_dir(str(directory), "/")
        with wasmtime.Store(self.engine) as store:
            store.set_wasi(wasi)
            instance = self.linker.instantiate(store, self.compiled)
            [interface] = [name for name in self.compiled.type.exports(self.engine) if "/guest@" in name]

            def call(name, *arguments):
                index = instance.get_export_index(store, name, instance.get_export_index(store, interface))
                return instance.get_func(store, index)(store, *arguments)

            call("create", "Shell", '["oracle"]')
            outcome = call("invoke", "run", json.dumps({"expressions": expressions}))
        assert isinstance(outcome, str), outcome.traceback
        return json.loads(outcome)


@pytest.fixture(scope="module")
def oracle():
    cache = load_settings().cache_dir
    built = build.build(build.Source(GUESTS / APP, cache), cache, lambda _: None)
    config = wasmtime.Config()
    capi.config_strategy_set(config.ptr(), WINCH)
    engine = wasmtime.Engine(config)
    return Oracle(engine, component.Component(engine, built.read_bytes()))


async def test_random_file_calls_give_what_wasmtime_gives(world, oracle, tmp_path):
    await world.deploy(APP)
    seen = set()
    for seed in SEEDS:
        calls = generate_program(seed)
        ours = await world.agent("Shell", str(seed)).run(calls)
        theirs = oracle.run(tmp_path / str(seed), calls)
        for number, (call, our, their) in enumerate(zip(calls, ours, theirs, strict=True)):
            assert our == their, f"seed {seed}, call {number}: {call}"
        seen.update(ours)
    assert seen >= {"None", "EBADF", "EEXIST", "EINVAL", "EISDIR", "ELOOP", "ENOENT", "ENOTDIR", "ENOTEMPTY", "EPERM"}
