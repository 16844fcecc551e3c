/* The way to the kernel. Allocators call our syscall() while they start, so finding the real one must not allocate. */
#include "base/base.h"

word page_bytes;
static void *found_syscall;

OUT_OF_LINE void *next_syscall(void) {
    if (!LOAD(found_syscall)) {
        void *found = sole_definition("syscall"); /* In older glibc, dlsym allocates. */
        STORE(found_syscall, found ? found : real_dlsym(RTLD_NEXT, "syscall"));
    }
    return LOAD(found_syscall);
}

/* A signal handler may be the first to call it, and must not need the loader. */
__attribute__((constructor)) static void find_syscall(void) { next_syscall(); }

/* We make system calls directly, here and elsewhere, because MPI and UCX patch libc's with hooks that take locks. */
void *map_memory(size_t nbytes) {
    long address = kernel(SYS_mmap, 0L, nbytes, (long)(PROT_READ | PROT_WRITE),
                           (long)(MAP_PRIVATE | MAP_ANONYMOUS), -1L, 0L);
    return address == -1 ? NULL : (void *)address;
}
