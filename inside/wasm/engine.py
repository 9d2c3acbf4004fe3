"""wasmtime's C API, as far as the runner needs it. Importing its Python bindings takes longer than a whole short run.

Nothing is freed, since the process ends with its one program.
"""

import ctypes
from ctypes import byref, c_char_p, c_int64, c_size_t, c_uint64, c_void_p

_COMPONENT = b"\0asm\x0d\0\1\0"
_FUNCTION, _U8, _RESULT = 0, 2, 19  # the tags of an export, and of a component's values


class Exited(Exception):
    """With the status that the program gave."""


class Stopped(Exception):
    """With wasmtime's words for a trap or an error."""


class NoEntry(Exception):
    """With the name of the export that is missing."""


class _Bytes(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("data", c_void_p))

    def content(self) -> bytes:
        return ctypes.string_at(self.data, self.size)


class _Tagged(ctypes.Structure):
    """An export or a value. Its union is also larger than any handle of an instance or a function."""

    _fields_ = (("tag", ctypes.c_uint8), ("of", c_uint64 * 16))


def _strings(texts: list[bytes]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*texts)


def _sized(content: bytes) -> tuple[bytes, c_size_t]:
    return content, c_size_t(len(content))


class Engine:
    """One store, for one program."""

    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        config = self._call("wasm_config_new")
        self._call("wasmtime_config_consume_fuel_set", config, True)
        self._engine = self._call("wasm_engine_new_with_config", config)
        self._store = self._call("wasmtime_store_new", self._engine, None, None)
        self._context = self._call("wasmtime_store_context", self._store)

    def _call(self, name: str, *arguments: object) -> c_void_p:
        (function := self._library[name]).restype = c_void_p
        return c_void_p(function(*arguments))

    def _is_true(self, name: str, *arguments: object) -> bool:
        (function := self._library[name]).restype = ctypes.c_bool
        return bool(function(*arguments))

    def _stopped(self, describe: str, cause: c_void_p) -> Stopped:
        self._call(describe, cause, byref(message := _Bytes()))
        return Stopped(message.content().decode(errors="replace").strip("\0\n "))

    def _do(self, name: str, *arguments: object, may_trap: bool = False) -> None:
        trap = c_void_p()
        if error := self._call(name, *arguments, *[byref(trap)] * may_trap):
            if self._is_true("wasmtime_error_exit_status", error, byref(status := ctypes.c_int())):
                raise Exited(status.value)
            raise self._stopped("wasmtime_error_message", error)
        if trap:
            raise self._stopped("wasm_trap_message", trap)

    def _made(self, name: str, *arguments: object) -> c_void_p:
        self._do(name, self._engine, *arguments, byref(made := c_void_p()))
        return made

    def give(self, argv: list[bytes], env: dict[bytes, bytes], folders: list[bytes]) -> bool:
        """With this process's three streams. Returns whether WASI takes them all."""
        wasi = self._call("wasi_config_new")
        for stream in ("stdin", "stdout", "stderr"):
            self._call(f"wasi_config_inherit_{stream}", wasi)
        variables = c_size_t(len(env)), _strings(list(env)), _strings(list(env.values()))
        taken = (
            self._is_true("wasi_config_set_argv", wasi, c_size_t(len(argv)), _strings(argv))
            and self._is_true("wasi_config_set_env", wasi, *variables)
            and all(self._is_true("wasi_config_preopen_dir", wasi, folder, folder, True) for folder in folders)
        )
        self._do("wasmtime_context_set_wasi", self._context, wasi)
        return taken

    def limit(self, memory: int, fuel: int) -> None:
        self._do("wasmtime_context_set_fuel", self._context, c_uint64(fuel))
        self._call("wasmtime_store_limiter", self._store, c_int64(memory), *[c_int64(-1)] * 4)

    def fuel_left(self) -> int:
        self._do("wasmtime_context_get_fuel", self._context, byref(fuel := c_uint64()))
        return fuel.value

    def compiled(self, component: bytes) -> bytes:
        made = self._made("wasmtime_component_new", *_sized(component))
        self._do("wasmtime_component_serialize", made, byref(code := _Bytes()))
        return code.content()

    def run_compiled(self, path: bytes) -> int:
        """Only for a file of our own, since it is machine code."""
        return self._run_component(self._made("wasmtime_component_deserialize_file", path), b"run")

    def run(self, content: bytes) -> int:
        if content.startswith(_COMPONENT):
            component = self._made("wasmtime_component_new", *_sized(content))
            return self._run_component(component, b"wasi:cli/run@0.2.0", b"run")
        module = self._made("wasmtime_module_new", *_sized(content))
        self._do("wasmtime_linker_define_wasi", linker := self._call("wasmtime_linker_new", self._engine))
        instance, start = _Tagged().of, _Tagged()
        self._do("wasmtime_linker_instantiate", linker, self._context, module, instance, may_trap=True)
        found = self._is_true("wasmtime_instance_export_get", self._context, instance, *_sized(b"_start"), byref(start))
        if not found or start.tag != _FUNCTION:
            raise NoEntry("_start")
        self._do("wasmtime_func_call", self._context, start.of, *[None, c_size_t(0)] * 2, may_trap=True)
        return 0

    def _run_component(self, component: c_void_p, *names: bytes) -> int:
        linker = self._call("wasmtime_component_linker_new", self._engine)
        self._do("wasmtime_component_linker_add_wasip2", linker)
        instance, function, result, index = _Tagged().of, _Tagged().of, _Tagged(), c_void_p()
        self._do("wasmtime_component_linker_instantiate", linker, self._context, component, instance)
        for name in names:
            arguments = instance, self._context, index, *_sized(name)
            if not (index := self._call("wasmtime_component_instance_get_export_index", *arguments)):
                break
        if not (
            index and self._is_true("wasmtime_component_instance_get_func", instance, self._context, index, function)
        ):
            raise NoEntry("wasi:cli/run")
        self._do("wasmtime_component_func_call", function, self._context, None, c_size_t(0), byref(result), c_size_t(1))
        first: int = bytes(result.of)[0]
        return first if result.tag == _U8 else int(result.tag != _RESULT or not first)
