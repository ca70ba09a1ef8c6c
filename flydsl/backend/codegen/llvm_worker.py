"""The program that `llvm.py` starts: it answers each line of JSON on stdin with one line on stdout.

It imports nothing of flydsl, so that it starts quickly.
"""

from __future__ import annotations

import base64
import json
import os
import sys
from typing import Any


def _link(binding: Any, module: Any, bitcode: bytes) -> None:
    library = binding.parse_bitcode(bitcode)
    declared = {item.name: str(item.global_value_type) for item in module.functions if item.is_declaration}
    if library.triple and library.triple.split("-")[0] != module.triple.split("-")[0]:
        raise RuntimeError(f"the bitcode is for {library.triple}, not {module.triple}")
    library.triple, library.data_layout = module.triple, module.data_layout
    for function in library.functions:
        # LLVM accepts a call of another type, whose result is undefined.
        wanted = declared.get(function.name)
        if wanted and not function.is_declaration and wanted != str(function.global_value_type):
            raise RuntimeError(f"{function.name} is {function.global_value_type} in its bitcode, not {wanted}")
    module.link_in(library)


def _hide_all_but(module: Any, kernel: str) -> None:
    """Lets library functions be inlined and dropped. Variables stay visible to the host, by direct addresses."""
    for function in module.functions:
        if not function.is_declaration and function.name != kernel:
            function.linkage = "internal"
    for variable in module.global_variables:
        if not variable.is_declaration and variable.linkage.name == "external":
            variable.visibility = "protected"


def generate(binding: Any, request: dict[str, Any]) -> dict[str, str]:
    logged = os.fstat(2).st_size
    for option in (f"-rotation-max-header-size={request['loop_head']}", *request["own_options"]):
        binding.set_option("LLVM", option)
    if os.fstat(2).st_size != logged:  # of a bad value, LLVM only prints a complaint, which the parent reads
        sys.exit(1)
    machine = binding.Target.from_triple(request["triple"]).create_target_machine(
        cpu=request["cpu"], features=request["features"], opt=3, reloc="pic", codemodel="small"
    )
    machine.set_asm_verbosity(request["object"])  # the comments of AMD assembly give occupancy and code size
    module = binding.parse_assembly(request["text"])
    module.triple, module.data_layout = request["triple"], str(machine.target_data)
    for library in request["libraries"]:
        _link(binding, module, base64.b64decode(library))
    if request["libraries"]:
        _hide_all_but(module, request["kernel"])
    module.verify()

    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.slp_vectorization = True  # as clang has it: pairs of narrow floats become one instruction
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)

    declared = {function.name for function in module.functions if function.is_declaration}
    missing = sorted(name for name in declared - set(request["provided"]) if not name.startswith("llvm."))
    if missing:
        raise RuntimeError(f"nothing defines {', '.join(missing)}")
    immovable = any(name.startswith(tuple(request["immovable"])) for name in declared)
    for option in (f"-disable-machine-sink={int(immovable)}", *request["options"], *request["own_options"]):
        binding.set_option("", option)  # it outlasts the request, so each one sets it
    reply = {"optimized": str(module) if request["keep_optimized"] else "", "object": "", "assembly": ""}
    if request["object"]:  # emitting changes the module, so each form starts from its own copy
        reply["object"] = base64.b64encode(machine.emit_object(module.clone())).decode()
    if request["listing"] or not request["object"]:
        reply["assembly"] = machine.emit_assembly(module)
    return reply


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever LLVM prints must not reach the replies
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    for line in sys.stdin:
        try:
            reply = generate(binding, json.loads(line))
        except RuntimeError as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
