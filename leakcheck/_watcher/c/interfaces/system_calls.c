/* Stands in front of libc's syscall(), by which programs lock memory and use io_uring with no library. */
#include "interfaces/interfaces.h"

static int unmap_by_system_call(void *address, size_t nbytes) { return kernel(SYS_munmap, address, nbytes); }

static OUT_OF_LINE long run_system_call(const struct watched_system_call *row, SIX_WORDS, void *caller) {
    if (!is_watching()) return kernel(row->number, a, b, c, d, e, f);
    struct call call = {"syscall", row->interface, next_syscall(), caller, ARGUMENTS(a, b, c, d, e, f), .system_call = row};
    return run_call(&call, row->handle);
}

EXPORT long watched_syscall(long number, SIX_WORDS) __asm__("syscall");
long watched_syscall(long number, SIX_WORDS) {
    FOR_ROWS(row, watched_system_calls)
        if (row->number == number) return run_system_call(row, a, b, c, d, e, f, __builtin_return_address(0));
    if (number == SYS_munmap) return watch_unmap("syscall", next_syscall(), unmap_by_system_call, (void *)a, b);
    if (number == SYS_close) before_close("syscall", next_syscall(), a);
    if (number == SYS_execve || number == SYS_execveat) return launch_by_system_call(number, a, b, c, d, e);
    if (number == SYS_seccomp) STORE(is_sandboxed, true);
    /* This must compile to a jump, since a child of vfork or clone cannot return through a frame of ours. */
    TAIL_CALL return ((long (*)(long, SIX_WORDS))next_syscall())(number, a, b, c, d, e, f);
}
