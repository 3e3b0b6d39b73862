"""Runs a script in this process, as if `python` had been started on it."""

import builtins
import os
import runpy
import sys
import types
from importlib.machinery import BuiltinImporter, SourceFileLoader

from mpi4py.run import set_abort_status

from hcrt.wire.control import Failed, Returned
from hcrt.worker import generators, link, sources
from hcrt.worker.causes import describe, exit_code
from hcrt.worker.progress import LoopProgress
from hcrt.worker.resuming import await_snapshot


def run(node: link.Link, arguments: list[str]) -> None:
    snapshot = await_snapshot(node) if os.environ["HCRT_RESUMED"] == "1" else None
    node.begin(node.setup.job)
    progress = LoopProgress(node, snapshot)
    progress.begin(generators.fresh_mark)
    if sources.may_loop:  # It has been preloaded.
        progress.expect_loop()
    typed = node.setup.argv  # It lacks the interpreter if that came from the script's first line.
    sys.orig_argv[:] = typed if len(typed) > len(arguments) else [sys.executable, *arguments]
    failure: BaseException | None = None
    try:
        try:
            _execute(arguments, progress)
        finally:
            if link.current:
                progress.close()
    except SystemExit as error:
        failure = error
    except BaseException as error:
        failure = error
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    code = exit_code(failure) if failure else 0
    if link.current and failure and code:
        # Without an abort this rank would wait in MPI_Finalize for peers that are waiting for it.
        set_abort_status(code if node.setup.size > 1 else 0)
        node.send(Failed(0, 0, describe(failure), code))
    elif link.current and node.setup.size > 1:
        node.send(Returned(node.setup.crew))
    raise failure if isinstance(failure, SystemExit) else SystemExit(code)


def _execute(arguments: list[str], progress: LoopProgress) -> None:
    main = types.ModuleType("__main__")
    main.__dict__.update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.modules["__main__"] = main
    match arguments:
        case ["-c", source, *rest]:
            _enter("", ["-c", *rest])
            if "iterate" in source:
                progress.expect_loop()
            exec(compile(source, "<string>", "exec", dont_inherit=True), main.__dict__)
        case ["-m", name, *rest]:
            _enter(os.getcwd(), ["-m", *rest])
            runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # What `python -m` itself calls.
        case [path, *_] if os.path.isdir(path) or path.endswith((".zip", ".pyz")):
            _enter(os.path.abspath(path), arguments)
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        case [path, *_]:
            file = os.path.join(os.getcwd(), path)
            loader = SourceFileLoader("__main__", file)
            sources.remember(file)
            try:
                content = loader.get_data(file)
            except OSError as error:
                cause = f"[Errno {error.errno}] {error.strerror}"
                print(f"{sys.executable}: can't open file {file!r}: {cause}", file=sys.stderr)
                sys.exit(2)
            _enter(os.path.dirname(os.path.realpath(path)), arguments)
            main.__dict__.update(__file__=file, __cached__=None, __loader__=loader)
            if b"iterate" in content:
                progress.expect_loop()
            exec(compile(content, file, "exec", dont_inherit=True), main.__dict__)


def _enter(folder: str, argv: list[str]) -> None:
    sys.argv[:] = argv
    sys.path.insert(0, folder)
    sources.forget_shadowed([folder])
