"""Builds each stack of stacks.toml, installs qexport into it, and runs the core tests there.

    python tests/stacks/run.py [STACK ...] [--resolve-only] [--keep] [-- PYTEST_ARGUMENT ...]

A stack fails if installing qexport changes one of its packages, if `pip check` finds a conflict,
or if a test fails. One that does not resolve without qexport is reported, and fails nothing.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STACKS = tomllib.loads(Path(__file__).with_name("stacks.toml").read_text())
CORE = "@tests/stacks/core.txt"
UV = "uv==0.13.15"
TEST_TOOLS = ("pip", "pytest", "hypothesis", "psutil", "accelerate", "peft", "compressed-tensors")
SHOWN = "torch transformers nvidia-modelopt megatron-core numba numpy triton peft vllm sglang"
ENVIRONMENT = {"UV_PYTHON_DOWNLOADS": "never", "UV_SYSTEM_CERTS": "1", "UV_NO_PROGRESS": "1"}


class Unavailable(Exception):
    """The stack cannot be built here, for a reason that has nothing to do with qexport."""


class Failed(Exception):
    pass


class Stack:
    def __init__(self, name, folder):
        self.packages, self.version = STACKS[name]["packages"], STACKS[name]["python"]
        self.more_tests = STACKS[name].get("more_tests", [])
        self.folder, self._uv = folder / name, folder / "uv/bin/uv"
        self.python = self.folder / "bin/python"

    def uv(self, *arguments, lines=()):
        command = [self._uv, *arguments, "--python", self.python]
        text, env = "\n".join(lines), os.environ | ENVIRONMENT
        done = subprocess.run(command, input=text, env=env, capture_output=True, text=True)
        if done.returncode:
            raise Failed(done.stderr.strip())
        return done.stdout

    def create(self):
        command = [self._uv, "venv", "--quiet", "--clear", "--python", find_python(self.version)]
        subprocess.run([*command, self.folder], env=os.environ | ENVIRONMENT, check=True)

    def resolve(self):
        """The stack's own versions, and those once qexport has joined them."""
        compile_ = ("pip", "compile", "--no-header", "--no-annotate", "-")
        try:
            own = self.uv(*compile_, lines=self.packages).splitlines()
        except Failed as error:
            if "No solution found" not in str(error):
                raise
            raise Unavailable(f"it does not resolve by itself\n{error}") from None
        return own, self.uv(*compile_, lines=[*own, str(ROOT)]).splitlines()

    def install(self, own):
        self.uv("pip", "install", "--requirements", "-", lines=own)
        before = self.installed()
        self.uv("pip", "install", "--editable", ROOT)
        after = self.installed()
        if changed := sorted(set(before) - set(after)):
            raise Failed(f"installing qexport replaced {', '.join(changed)}")
        self.uv("pip", "install", "--constraints", "-", *TEST_TOOLS, lines=after)
        check = subprocess.run([self.python, "-m", "pip", "check"], capture_output=True, text=True)
        if check.returncode:
            raise Failed(f"pip check\n{check.stdout}{check.stderr}")
        return self.installed()

    def installed(self):
        return self.uv("pip", "freeze", "--exclude-editable").splitlines()

    def test(self, arguments):
        command = [self.python, "-m", "pytest", "-q", "-p", "no:cacheprovider", CORE]
        if subprocess.run([*command, *self.more_tests, *arguments], cwd=ROOT).returncode:
            raise Failed("the core tests")


def find_python(version):
    """One of pyenv's, whose shims run only the selected version, or else one on the PATH."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = next(pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}"))
    if found is None:
        raise Unavailable(f"Python {version} is not installed")
    return found


def describe(stack, pins):
    versions = dict(re.findall(r"^([\w.-]+)==(\S+)", "\n".join(pins), re.MULTILINE))
    shown = (f"{name} {versions[name]}" for name in SHOWN.split() if name in versions)
    return ", ".join([f"Python {stack.version}", *shown])


def check(stack, options, pytest_arguments):
    stack.create()
    own, joined = stack.resolve()
    if options.resolve_only:
        return f"resolves: {describe(stack, joined)}"
    versions = describe(stack, stack.install(own))
    print(versions, flush=True)
    stack.test(pytest_arguments)
    return f"passed: {versions}"


def main(arguments):
    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stacks", nargs="*", help=f"by default all: {', '.join(STACKS)}")
    parser.add_argument("--resolve-only", action="store_true", help="install nothing")
    parser.add_argument("--keep", action="store_true", help="leave each environment in place")
    parser.add_argument("--folder", type=Path, default=ROOT / ".stacks", help="where to build")
    options = parser.parse_args(arguments[:end])
    if unknown := [name for name in options.stacks if name not in STACKS]:
        parser.error(f"there is no stack {unknown[0]!r}; choose from {', '.join(STACKS)}")

    folder = options.folder.resolve()
    if not (folder / "uv/bin/uv").exists():
        venv.create(folder / "uv", with_pip=True)
        subprocess.run([folder / "uv/bin/pip", "install", "--quiet", UV], check=True)
    results = {}
    for name in options.stacks or STACKS:
        print(f"== {name}", flush=True)
        stack = Stack(name, folder)
        try:
            results[name] = check(stack, options, arguments[end + 1 :])
        except (Unavailable, Failed) as error:
            results[name] = f"{'FAILED' if isinstance(error, Failed) else 'not built'}: {error}"
        finally:
            if not options.keep:
                shutil.rmtree(stack.folder, ignore_errors=True)
        print(results[name], flush=True)
    print("\n== summary")
    for name, result in results.items():
        print(f"{name:22}{result.splitlines()[0]}")
    return any(result.startswith("FAILED") for result in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
