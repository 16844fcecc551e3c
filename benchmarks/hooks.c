/* Loops of system calls that touch no region. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void map_and_unmap(long rounds) {
    while (rounds--)
        if (munmap(mmap(NULL, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1 << 16)) abort();
}

void ask_for_parent(long rounds) {
    while (rounds--) syscall(SYS_getppid);
}
