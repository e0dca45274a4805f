"""`GOMP_parallel`, made of the entry points of Intel's OpenMP runtime.

That is torch's runtime on Windows, where it does not have GNU's names.
"""

from __future__ import annotations

import ctypes
from typing import Any

from gradweld.compiler.lower.llvm import jit

# `@place` is the runtime's `ident_t`. Its flag 2 says that the caller is compiled C.
_MODULE = """
@source = internal constant [18 x i8] c";unknown;;0;0;;;;\\00"
@place = internal global {{i32, i32, i32, i32, ptr}} {{i32 0, i32 2, i32 0, i32 0, ptr @source}}

define internal void @task(ptr %thread, ptr %member, ptr %function, ptr %job) nounwind {{
  call void %function(ptr %job)
  ret void
}}

define void @kernel(ptr %function, ptr %job, i32 %threads, i32 %flags) nounwind {{
  %own = call i32 inttoptr (i64 {global_thread_num} to ptr)(ptr @place)
  call void inttoptr (i64 {push_num_threads} to ptr)(ptr @place, i32 %own, i32 %threads)
  call void (ptr, i32, ptr, ...) inttoptr (i64 {fork_call} to ptr)(
    ptr @place, i32 2, ptr @task, ptr %function, ptr %job)
  ret void
}}
"""


def parallel(runtime: ctypes.CDLL) -> Any:
    """`parallel(function, job, threads, flags)` calls `function(job)` on that many threads."""
    addresses = {
        name: ctypes.cast(runtime[f"__kmpc_{name}"], ctypes.c_void_p).value
        for name in ("global_thread_num", "push_num_threads", "fork_call")
    }
    code = jit.assemble(_MODULE.format(**addresses), jit.host())
    pointer, number = ctypes.c_void_p, ctypes.c_uint
    function: Any = ctypes.CFUNCTYPE(None, pointer, pointer, number, number)(code.address)
    # The machine code lives only as long as this object.
    function.code = code
    return function
