"""Carries out the instructions that `saving` has pickled. Checkpoints name these methods, so they stay."""

import builtins
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, MappingProxyType
from typing import IO, Any

import numpy as np

from hcrt.worker.causes import describe
from hcrt.worker.reentry import Declined, arrays, kinds, sets, tensors
from hcrt.worker.reentry.descriptors import Stream
from hcrt.worker.reentry.saving import CALLS, meaning
from hcrt.worker.reentry.survey import Survey
from hcrt.worker.reentry.variables import UNBOUND, Variable

_Layout = tuple[Any, ...]


class Loader(pickle.Unpickler):
    def __init__(self, source: IO[bytes], survey: Survey, read_block: Callable[[int, memoryview], object]):
        super().__init__(source)
        self.roots: dict[str, Any] = {}
        self.streams: list[Stream] = []
        self._survey = survey
        self._read_block = read_block
        self._remembered: dict[int, Any] = {}
        self._name = "the state"
        self._variable = ""

    def run(self) -> None:
        try:
            while self.load():
                pass
        except Declined:
            raise
        except Exception as error:
            raise Declined(describe(error, f"cannot restore {self._name}:")) from None
        self._remembered.clear()

    def persistent_load(self, call: Any) -> Any:
        return getattr(self, f"_do_{call[0]}")(*call[1:])

    def _counterpart(self, name: str | None, kind: type) -> Any:
        found = self._survey.found.get(name or "")
        return found if type(found) is kind else None

    def _differs(self) -> Declined:
        return Declined(f"finds that {self._name} has come out differently, and cannot be restored")

    def _do_root(self, name: str, value: Any) -> bool:
        if name == CALLS:
            self._compare_calls(value)
        self.roots[name] = value
        return True

    def _compare_calls(self, calls: list[tuple[bytes, int]]) -> None:
        frames = self._survey.program.frames
        if len(frames) != len(calls):
            raise Declined("has reached its loop by another way")
        for frame, (saved, instruction) in zip(frames, calls, strict=True):
            code = marshal.loads(saved)
            if code != frame.f_code and code.co_qualname == frame.f_code.co_qualname:
                raise Declined(f"runs {code.co_filename}, which has been edited since")
            if (code, instruction) != (frame.f_code, frame.f_lasti):
                raise Declined(f"has reached its loop by another way, in {code.co_name}")

    def _do_variable(self, name: str) -> bool:
        self._variable, self._name = name, f"`{name}`"
        return True

    def _do_assign(self, holder: object, value: object, local: object) -> bool:
        if value is UNBOUND:
            return True
        variable = Variable(holder, self._variable)
        fresh = variable.get()
        if fresh is not value and not (local and local == meaning(self._survey, variable.name, fresh)):
            variable.set(value)
        return True

    def _do_delete(self, holder: object, name: str) -> bool:
        if (variable := Variable(holder, name)).get() is not UNBOUND:
            variable.delete()
        return True

    def _do_unchanged(self) -> object:
        return UNBOUND

    def _do_remember(self, number: int, item: object) -> object:
        self._remembered[number] = item
        return item

    def _do_recall(self, number: int) -> object:
        return self._remembered[number]

    def _do_first(self, item: object, others: object) -> object:
        return item

    def _do_find(self, name: str, kind: str) -> object:
        if type(found := self._survey.found.get(name)).__name__ != kind:
            raise self._differs()
        return found

    def _do_handle(self, handle: object, fingerprint: object, carried: object) -> object:
        if kinds.fingerprint(handle) != fingerprint:
            raise self._differs()
        return handle

    def _do_frame(self, number: int) -> object:
        return self._survey.program.frames[number]

    def _do_module(self, name: str) -> object:
        return importlib.import_module(name)

    def _do_namespace(self, name: str) -> object:
        return vars(importlib.import_module(name))

    def _do_private_namespace(self, name: str | None, module: str | None) -> object:
        found = self._counterpart(name, dict)
        return {"__builtins__": builtins, "__name__": module} if found is None else found

    def _do_global_class(self, module: str, name: str) -> object:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))

    def _do_function(self, name: str | None, code: CodeType, namespace: Any, cells: Any, _: object) -> object:
        found = self._counterpart(name, FunctionType)
        if found and found.__code__ == code:
            if list(map(id, found.__closure__ or ())) == list(map(id, cells or ())):
                return found
        elif found and found.__code__.co_qualname == code.co_qualname and code.co_name != "<lambda>":
            raise Declined(f"runs {code.co_filename}, which has been edited since")
        return FunctionType(code, namespace, closure=cells)

    def _do_container(self, name: str | None, kind: type) -> object:
        found = self._counterpart(name, kind)
        return kind() if found is None else found

    def _do_fill(self, target: Any, content: Any) -> object:
        if isinstance(target, dict):
            target.clear()
            target.update(content)
        else:
            target[:] = content
        return target

    def _do_fill_set(self, target: set[object], members: list[object], table: sets.Table) -> object:
        if not sets.refill(target, members, table):
            raise Declined(f"has a set in {self._name} whose order cannot be restored")
        return target

    def _do_dict_view(self, mapping: object, method: str) -> object:
        return getattr(mapping, method)()

    def _do_dict_proxy(self, mapping: Any) -> object:
        return MappingProxyType(mapping)

    def _do_frozenset(self, name: str, members: list[object]) -> object:
        found = self._counterpart(name, frozenset)
        return (
            found if found == frozenset(members) else frozenset(members)
        )  # The one found has the same order.

    def _do_instance(self, name: str, kind: type, make: Callable[..., object], arguments: Any) -> object:
        found = self._counterpart(name, kind)
        return make(*arguments) if found is None else found

    def _do_fill_instance(self, target: Any, state: Any, items: Any, pairs: Any) -> object:
        if items is not None or pairs is not None:
            target.clear()
        if items:
            target.extend(items)
        for key, value in pairs or ():
            target[key] = value
        if hasattr(type(target), "__setstate__"):
            try:
                if state is not None:
                    target.__setstate__(state)
            except AttributeError:  # A constant refuses even the value that it has.
                if target.__getstate__() != state:
                    raise
            return target
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if type(target).__dictoffset__:
            attributes = dict(attributes or {})
            if not kinds.pickles_itself(type(target)):
                vars(target).clear()
            vars(target).update(attributes)
        for name, value in slots.items():
            object.__setattr__(target, name, value)
        return target

    def _do_object_array(self, name: str, shape: tuple[int, ...], dtype: Any) -> object:
        found = self._counterpart(name, np.ndarray)
        fits = found is not None and (found.shape, found.dtype) == (shape, dtype) and found.flags.writeable
        return found if fits else np.empty(shape, dtype)

    def _do_fill_objects(self, target: arrays.Array, content: arrays.Array) -> object:
        target[...] = content
        return target

    def _do_array(self, name: str | None, layout: _Layout, is_dense: bool) -> object:
        wanted, found = arrays.Layout(*layout), self._counterpart(name, layout[0])
        if found is not None and arrays.Layout.of(found) == wanted and arrays.root_of(found) is found:
            if found.base is None:
                found.flags.writeable = True
            if found.flags.writeable:
                return found
        return wanted.build() if is_dense else np.empty(wanted.shape, wanted.dtype).view(wanted.kind)

    def _do_mapped(self, name: str | None, layout: _Layout, path: str, mode: Any, offset: int) -> object:
        wanted, found = arrays.Layout(*layout), self._counterpart(name, layout[0])
        if found is not None and (arrays.mapped_file(found), arrays.Layout.of(found)) == (path, wanted):
            return found
        order: Any = "F" if wanted.strides[0] < wanted.strides[-1] else "C"
        return np.memmap(path, wanted.dtype, "r+" if mode == "w+" else mode, offset, wanted.shape, order)

    def _do_view(self, root: arrays.Array, layout: _Layout, offset: int) -> object:
        view = arrays.Layout(*layout).build(arrays.raw(root), offset)
        if isinstance(view, np.memmap):
            view.__array_finalize__(root)
            view.flush = root.flush  # type: ignore[method-assign,attr-defined]  # Its base is a plain array.
        return view

    def _do_fill_array(self, target: arrays.Array, block: bytes | int) -> object:
        memory = arrays.raw(target)
        if isinstance(block, bytes):
            memory.data[:] = block
        else:
            self._read_block(block, memory.data)
        if not arrays.is_dense(target):
            target[...] = memory.view(target.dtype).reshape(target.shape)
        return target

    def _do_fill_buffer(self, target: Any, block: bytes | int) -> object:
        self._do_fill_array(np.frombuffer(target, np.uint8), block)
        return target

    def _do_storage(self, name: str | None, kind: type, size: int, device: str) -> object:
        found = self._counterpart(name, kind)
        fits = found is not None and (found.nbytes(), str(found.device)) == (size, device)
        return found if fits else tensors.new_storage(size, device)

    def _do_fill_storage(self, storage: object, block: bytes | int) -> object:
        tensors.fill(storage, lambda content: self._do_fill_array(content, block))
        return storage

    def _do_tensor(self, name: str | None, kind: type, *parts: Any) -> object:
        return tensors.build(self._counterpart(name, kind), kind, *parts)

    def _do_finish_tensor(self, tensor: Any, grad: object, attributes: Any) -> object:
        if tensor.is_leaf:
            tensor.grad = grad
        vars(tensor).update(attributes)
        return tensor

    def _do_finish_array(self, array: arrays.Array, writeable: bool, attributes: Any) -> object:
        if not writeable:
            array.flags.writeable = False
        if attributes:
            vars(array).update(attributes)
        return array

    def _do_compare(self, array: arrays.Array, fingerprint: int) -> object:
        if arrays.fingerprint(array) != fingerprint:
            path = arrays.mapped_file(array)
            raise Declined(f"reads {path}, which has changed since") if path else self._differs()
        return array

    def _do_standard_stream(self, fd: int) -> object:
        return sys.stdout if fd == 1 else sys.stderr

    def _do_flushed(self, stream: IO[Any]) -> object:
        stream.flush()
        return stream

    def _do_closed_file(self, name: str | None, file_name: str, is_text: bool) -> object:
        found: Any = self._survey.found.get(name or "")
        if type(found) not in kinds.FILES:
            raw = io.FileIO(os.devnull)
            raw.name = file_name
            found = io.TextIOWrapper(raw) if is_text else raw
        found.close()
        return found

    def _do_file(self, file: Any, path: str, file_name: str, position: int) -> object:
        if file.closed or not (raw := kinds.raw_file(file)):
            raise Declined(f"has not opened {path} again")
        raw.name = file_name
        if not file.writable():  # The code between two loops may read on.
            file.seek(position)
        self.streams.append(Stream(file.fileno(), file, path, position))
        return file
