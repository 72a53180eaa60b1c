import errno
import inspect
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numba
import numpy as np
import pytest

import fastseg
from fastseg.kernels import cache, compiler, runs, soft

CALL_A_KERNEL = """
import numpy as np
from fastseg.kernels.scan import convert_changes_to_runs
print(convert_changes_to_runs(np.array([[0, 0], [3, 7]]), np.array([0, 7]), 9).tolist())
"""


def get_item(values, index):
    return values[index]


def load_and_check_compiled():
    """Load a new kernel, as a new process would, and return whether Numba compiled it."""
    cache._find_cache_directories.cache_clear()
    kernel = compiler.kernel(compiler.make_readonly_type(numba.int64), numba.int64)(get_item)
    assert kernel(np.array([4, 7]), 1) == 7
    return not kernel.load_dispatcher().stats.cache_hits


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    """Put all three cache directories below a temporary one."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", tmp_path / "package")
    monkeypatch.setattr(cache, "user_cache_dir", lambda _: tmp_path / "user")
    monkeypatch.setattr(cache, "_hash_sources", str)
    yield tmp_path
    cache._find_cache_directories.cache_clear()


def make_readonly(monkeypatch, root):
    """Unlike file permissions, this also applies to the root user."""

    def deny_writes(function, is_write):
        def call_checked(path, *arguments, **options):
            if str(path).startswith(str(root)) and is_write(*arguments):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *arguments, **options)

        return call_checked

    monkeypatch.setattr(os, "mkdir", deny_writes(os.mkdir, lambda *_: True))
    monkeypatch.setattr(os, "open", deny_writes(os.open, lambda flags, *_: flags & os.O_CREAT))


def test_concurrent_processes_compile_once_and_again_after_a_helper_changes(tmp_path):
    package = tmp_path / "fastseg"
    shutil.copytree(Path(fastseg.__file__).parent, package, ignore=lambda *_: ["__pycache__"])

    def count_compilations(process_count):
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", CALL_A_KERNEL],
                cwd=tmp_path,
                env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for _ in range(process_count)
        ]
        outputs = [process.communicate() for process in processes]
        assert all(stdout.strip() == "[[3, 9, 7]]" for stdout, _ in outputs), outputs
        return sum("Compiling" in stderr for _, stderr in outputs)

    assert count_compilations(3) == 1
    with open(package / "kernels" / "intrinsics.py", "a") as source:
        source.write("# changed\n")
    assert count_compilations(1) == 1
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["kernels"]


@pytest.mark.parametrize("readonly_name", ["package", "user", ""])
def test_a_prebuilt_readonly_cache_loads_without_compiling(cache_root, monkeypatch, readonly_name):
    assert load_and_check_compiled()
    make_readonly(monkeypatch, cache_root / readonly_name)
    assert not load_and_check_compiled()


def test_a_readonly_numba_cache_dir_loads_without_compiling(cache_root, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache_root / "image"))
    assert load_and_check_compiled()
    make_readonly(monkeypatch, cache_root / "image")
    assert not load_and_check_compiled()
    assert [path.parts[-3] for path in cache_root.rglob("*.zip")] == ["image"]


def test_an_empty_readonly_package_falls_back_to_the_user_cache(cache_root, monkeypatch):
    make_readonly(monkeypatch, cache_root / "package")
    assert [load_and_check_compiled(), load_and_check_compiled()] == [True, False]
    make_readonly(monkeypatch, cache_root)
    shutil.rmtree(cache_root / "user")
    assert [load_and_check_compiled(), load_and_check_compiled()] == [True, True]


def test_a_damaged_archive_is_compiled_again_and_replaced(cache_root):
    assert load_and_check_compiled()
    (path,) = cache_root.rglob("*.zip")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert [load_and_check_compiled(), load_and_check_compiled()] == [True, False]
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_bounds_checks_use_a_separate_cache_entry(cache_root, monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "0")
    assert load_and_check_compiled()
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    kernel = compiler.kernel(compiler.make_readonly_type(numba.int64), numba.int64)(get_item)
    with pytest.raises(IndexError):
        kernel(np.arange(4)[:2], 2)
    assert len(list(cache_root.rglob("*.zip"))) == 2


@pytest.mark.parametrize(
    ("target", "code"),
    [("fcntl.flock", errno.ENOLCK), ("fcntl.flock", errno.ENOSYS), ("os.replace", errno.ENOSPC)],
)
def test_kernels_run_without_file_locks_or_disk_space(cache_root, monkeypatch, target, code):
    def raise_error(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(target, raise_error)
    assert load_and_check_compiled()
    assert not list(cache_root.rglob("*.zip"))


def test_disabled_jit_raises_an_error_that_names_the_variable(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(fastseg.ExecutionError, match="Unset NUMBA_DISABLE_JIT"):
        compiler.kernel(numba.int64)(lambda value: value)(2)


def test_compile_all_kernels_loads_every_kernel_and_dtype_variant(monkeypatch):
    loaded = []
    monkeypatch.setattr(compiler.Kernel, "load_dispatcher", lambda kernel: loaded.append(kernel))
    assert compiler.compile_all_kernels() == len(loaded) == len(set(loaded))
    assert runs.overlay_runs in loaded
    assert soft.get_sums_kernel(np.dtype("u2"), np.dtype("f8")) in loaded


def test_every_function_that_returns_a_kernel_declares_its_dtype_variants():
    modules = {inspect.getmodule(kernel.function) for kernel in compiler.list_kernels()}
    factories = [
        value
        for module in modules
        for value in vars(module).values()
        if getattr(value, "__annotations__", {}).get("return") is compiler.Kernel
    ]
    assert factories
    assert all(factory.dtype_variants for factory in factories)
