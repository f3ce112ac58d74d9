"""Adapts a kernel's LLVM IR to Intel's OpenCL runtime for CPUs, with its optimiser off.

That runtime has sub-groups only as the lanes of vectors, and its optimiser takes up to 25 s to
vectorise one reduction, crashes on some kernels, and adds clusters of float64 wrongly. So we define
the functions on sub-groups ourselves, with shared memory and barriers. All the threads of a Triton
program reach such a call together.
"""

from __future__ import annotations

import re

from emitters.triton.xpu.translation import FLOATS

_WIDTH = 32

_DECLARATION = re.compile(r"^declare spir_func (\w+) @(\w+)\((.*)\).*$", re.MULTILINE)
_ON_SUB_GROUPS = re.compile(r"^declare .*(sub_?group|__spirv_Group)", re.MULTILINE | re.IGNORECASE)
_NEGATION = re.compile(rf"(%\S+) = fneg [a-z ]*?((?:<\d+ x )?({'|'.join(FLOATS)})>?) (%[\w.]+).*")
_NEEDED = ("declare spir_func i64 @_Z12get_local_idj(", "declare spir_func void @_Z7barrierj(")

# Each leaves in %from the thread whose value a shuffle gives.
_SHUFFLES = {
    "shuffle": f"%lane = and i32 %n, {_WIDTH - 1}\n%from = or i32 %first, %lane",
    "shuffle_xor": "%from = xor i32 %self, %n",
    "shuffle_up": "%back = sub i32 %self, %n\n%has = icmp sge i32 %back, %first\n"
    "%from = select i1 %has, i32 %back, i32 %self",
}
_OPERATIONS = {
    **{name: name.lower() for name in ("FAdd", "FMul")},
    **{f"I{name}": name.lower() for name in ("Add", "Mul")},
    **{kind + op: op.lower() for kind in ("Bitwise", "Logical") for op in ("And", "Or", "Xor")},
}
_COMPARISONS = {"SMax": "sgt", "SMin": "slt", "UMax": "ugt", "UMin": "ult"}
_FLOAT_COMPARISONS = {"FMax": "ogt", "FMin": "olt"}


def uses_sub_groups(module: str) -> bool:
    return bool(_ON_SUB_GROUPS.search(module))


def adapted(module: str, threads: int) -> str:
    return _without_sub_groups(_NEGATION.sub(_flipping_the_sign, module), threads)


def _flipping_the_sign(negation: re.Match[str]) -> str:
    """Across a barrier, the runtime gives every thread the last one's result of an `fneg`."""
    result, kind, element, operand = negation.groups()
    bits, name = FLOATS[element][0], f"%negation{negation.start()}"
    words, sign = kind.replace(element, f"i{bits}"), str(-(2 ** (bits - 1)))
    mask = sign if kind == element else f"splat (i{bits} {sign})"
    return (
        f"{name} = bitcast {kind} {operand} to {words}\n"
        f"{name}_flipped = xor {words} {name}, {mask}\n"
        f"{result} = bitcast {words} {name}_flipped to {kind}"
    )


def _without_sub_groups(module: str, threads: int) -> str:
    """The module without sub-groups, or as it is if it needs a function that we cannot define."""
    changed = _DECLARATION.sub(_definition, module)
    if changed == module or uses_sub_groups(changed):
        return module
    # Under their own names, they would be taken for the driver's.
    for name in re.findall(r"@emulated(\w+)", changed):
        changed = changed.replace(f"@{name}(", f"@emulated{name}(")
    lines = [f"{start}i32) convergent" for start in _NEEDED if start not in module]
    lines.append(f"@exchanged = internal addrspace(3) global [{threads} x i64] undef, align 8")
    return "\n".join([changed, *lines, ""])


def _definition(declaration: re.Match[str]) -> str:
    kind, name, parameters = declaration.groups()
    if (found := re.search(r"sub_group_(shuffle(_xor|_up)?)[a-zD]h?j$", name)) is not None:
        body = f"{_SHUFFLES[found[1]]}\n{_load('%result', kind, '%from')}"
        return _exchange(kind, name, f"{kind} %x, i32 %n", body)
    for operation in (*_OPERATIONS, *_COMPARISONS, *_FLOAT_COMPARISONS):
        if f"__spirv_GroupNonUniform{operation}ii" in name:
            # A fourth parameter cuts the sub-group into clusters of that many threads.
            size = "%size" if parameters.count(",") == 3 else str(_WIDTH)
            heading = f"i32 %scope, i32 %how, {kind} %x" + ", i32 %size" * (size == "%size")
            return _exchange(kind, name, heading, _reduction(operation, kind, size))
    return declaration[0]


def _exchange(kind: str, name: str, parameters: str, body: str) -> str:
    """A function in which each thread offers %x, and `body` makes %result of what is offered.

    Unless it is inlined, the runtime can give a stale value to a use between two calls.
    """
    return f"""
define internal spir_func {kind} @emulated{name}({parameters}) alwaysinline convergent {{
%id = call spir_func i64 @_Z12get_local_idj(i32 0)
%self = trunc i64 %id to i32
%first = and i32 %self, -{_WIDTH}
%own = getelementptr i64, ptr addrspace(3) @exchanged, i32 %self
store {kind} %x, ptr addrspace(3) %own
call spir_func void @_Z7barrierj(i32 1)
{body}
call spir_func void @_Z7barrierj(i32 1)
ret {kind} %result
}}"""


def _reduction(operation: str, kind: str, size: str) -> str:
    if operation in _OPERATIONS:
        combine = f"%result = {_OPERATIONS[operation]} {kind} %so_far, %offered"
    elif operation in _FLOAT_COMPARISONS:
        combine = (
            f"%wins = fcmp {_FLOAT_COMPARISONS[operation]} {kind} %so_far, %offered\n"
            f"%is_nan = fcmp uno {kind} %offered, %offered\n%stays = or i1 %wins, %is_nan\n"
            f"%result = select i1 %stays, {kind} %so_far, {kind} %offered"
        )
    else:
        combine = (
            f"%stays = icmp {_COMPARISONS[operation]} {kind} %so_far, %offered\n"
            f"%result = select i1 %stays, {kind} %so_far, {kind} %offered"
        )
    return f"""br label %start
start:
%mask = sub i32 0, {size}
%leader = and i32 %self, %mask
{_load("%leading", kind, "%leader")}
br label %turn
turn:
%k = phi i32 [1, %start], [%next, %turn]
%so_far = phi {kind} [%leading, %start], [%result, %turn]
%from = add i32 %leader, %k
{_load("%offered", kind, "%from")}
{combine}
%next = add i32 %k, 1
%goes_on = icmp ult i32 %next, {size}
br i1 %goes_on, label %turn, label %done
done:"""


def _load(name: str, kind: str, thread: str) -> str:
    cell = f"{name}_cell = getelementptr i64, ptr addrspace(3) @exchanged, i32 {thread}"
    return f"{cell}\n{name} = load {kind}, ptr addrspace(3) {name}_cell"
