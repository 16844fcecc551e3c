/* As a library, locks memory unseen and unlocks it in a destructor. As a program, confines itself as its argument says. */
#include "cases.h"
#include <linux/seccomp.h>
#include <linux/filter.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#ifdef LIBRARY
static void *memory;
__attribute__((constructor)) static void start(void) {
    memory = mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    CHECK(memory != MAP_FAILED);
}
__attribute__((destructor)) static void stop(void) { munmap(memory, SIZE); }
#else
int main(int argc, char **argv) {
    struct sock_filter only_exit[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    if (IS("other-user")) CHECK(!mlock(argv, 1) && !munlock(argv, 1));
    if (IS("other-user")) CHECK(!setuid(65534) && !mlock(pages(SIZE), SIZE)); // @made
    if (IS("other-root")) CHECK(!chroot(argv[2]) && !mlock(pages(SIZE), SIZE));
    if (IS("sandbox")) {
        CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
        CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, only_exit}));
    }
}
#endif
