"""The child process of `isa_decode.py`: for each line of JSON on stdin, one of (address, text, size) rows on stdout."""

import ctypes as c
import functools
import json
import sys


def load(libraries):
    *_, llvm = [c.CDLL(library) for library in libraries]
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        getattr(llvm, "LLVMInitializeAMDGPU" + part)()
    llvm.LLVMCreateDisasmCPU.restype = c.c_void_p
    llvm.LLVMDisasmInstruction.argtypes = [c.c_void_p, c.c_char_p, c.c_uint64, c.c_uint64, c.c_char_p, c.c_size_t]
    return llvm


@functools.cache
def context_for(llvm, arch):
    return llvm.LLVMCreateDisasmCPU(b"amdgcn-amd-amdhsa", arch.encode(), None, 0, None, None)


def decode(llvm, arch, code):
    context, text = context_for(llvm, arch), c.create_string_buffer(512)
    for start, digits in code:
        section, at = bytes.fromhex(digits), 0
        while window := section[at : at + 32]:
            size = llvm.LLVMDisasmInstruction(context, window, len(window), start + at, text, len(text))
            line = text.value.decode().split(";")[0].strip() if size else f".long 0x{window[3::-1].hex()}"
            yield start + at, line, size or 4
            at += size or 4


if __name__ == "__main__":
    library = load(sys.argv[1:])
    for request in sys.stdin:
        print(json.dumps(list(decode(library, **json.loads(request)))), flush=True)
