/* What is known only at a normal exit: that nothing more will be released, and what the kernel still counts. */
#include "calls/calls.h"

bool is_sandboxed;
static pid_t first_process; /* Any other is a fork, whose rings may be its parent's. */

static word (*next_prctl)(SIX_WORDS);
__attribute__((constructor)) static void find_prctl(void) { STORE(next_prctl, real_dlsym(RTLD_NEXT, "prctl")); }

/* A seccomp filter may kill the process for the system calls that the count needs. */
EXPORT word exported_prctl(SIX_WORDS) __asm__("prctl");
word exported_prctl(SIX_WORDS) {
    if ((int)a == PR_SET_SECCOMP) STORE(is_sandboxed, true);
    if (!LOAD(next_prctl)) find_prctl();
    return next_prctl(a, b, c, d, e, f);
}

static int64_t status_bytes(const struct text *status, const char *field) {
    const char *line = status->failed ? NULL : strstr(status->bytes, field);
    return line ? atol(line + strlen(field)) << 10 : 0;
}

/* Each buffer is a line such as "0: 0x7f3a00000000/4096". Some kernels list an empty slot at the address -1. */
static int64_t buffer_bytes(const char *descriptor) {
    char path[64];
    stpcpy(stpcpy(path, "/proc/self/fdinfo/"), descriptor);
    struct text details = {0};
    put_file(&details, path);
    int64_t nbytes = 0;
    for (char *at = details.failed ? NULL : strstr(details.bytes, "UserBufs:"); at && (at = strstr(at, ": 0x"));)
        if (strtoul(at + 2, &at, 16) != ULONG_MAX && *at == '/') nbytes += atol(at + 1);
    discard(&details);
    return nbytes;
}

/* Returns the size of the buffers of the process's rings, or -1 if it has no ring. */
static int64_t ring_bytes(void) {
    long size, folder = kernel(SYS_openat, (long)AT_FDCWD, "/proc/self/fd", (long)(O_RDONLY | O_CLOEXEC));
    if (folder < 0) return -1;
    _Alignas(struct dirent64) char entries[2048];
    struct text inodes = {0};
    int64_t nbytes = 0;
    while ((size = kernel(SYS_getdents64, folder, entries, sizeof entries)) > 0) {
        for (struct dirent64 *entry = (void *)entries; (char *)entry < entries + size; entry = (void *)((char *)entry + entry->d_reclen)) {
            char target[32] = "";
            struct stat ring;
            kernel(SYS_readlinkat, folder, entry->d_name, target, sizeof target - 1);
            if (strcmp(target, "anon_inode:[io_uring]") || fstat(atol(entry->d_name), &ring)) continue;
            if (inodes.size && memmem(inodes.bytes, inodes.size, &ring.st_ino, sizeof ring.st_ino)) continue;
            put_bytes(&inodes, &ring.st_ino, sizeof ring.st_ino);
            nbytes += buffer_bytes(entry->d_name);
        }
    }
    kernel(SYS_close, folder);
    discard(&inodes);
    return inodes.size ? nbytes : -1;
}

/* As kernel_counts.py does, this takes the rings' own lists where there are any, and waits for VmPin to settle. */
static int64_t unexplained_bytes(int64_t in_rings) {
    enum { STEP_MILLISECONDS = 20 };
    for (int waited = 0;; waited += STEP_MILLISECONDS) {
        struct text status = {0};
        put_file(&status, "/proc/self/status");
        int64_t pinned = in_rings < 0 ? status_bytes(&status, "\nVmPin:") : 0;
        int64_t nbytes = status_bytes(&status, "\nVmLck:") + (in_rings < 0 ? pinned : in_rings) - leakcheck_watcher_pinned_bytes();
        discard(&status);
        if (nbytes <= 0 || !pinned || waited >= UNPIN_MILLISECONDS) return nbytes;
        kernel(SYS_nanosleep, &(struct timespec){.tv_nsec = STEP_MILLISECONDS * 1000000}, 0L);
    }
}

/* As a destructor, this runs even if LeakSanitizer then ends the process. */
__attribute__((destructor)) static void mark_exit(void) {
    if (!state || !LOAD(ledger->table)) return;
    lock();
    if (ledger->table->pid == own_pid()) ledger->table->epoch = 1;
    unlock();
}

static void count_at_exit(int status, void *unused) {
    mark_exit();
    if (LOAD(is_sandboxed)) return;
    int64_t in_rings = ring_bytes();
    if (in_rings > 0 && own_pid() != first_process) return;
    int64_t nbytes = unexplained_bytes(in_rings);
    if (nbytes <= 0) return post_counted_exit();
    struct text line = {0};
    put_json(&line, "[\"kernel\",%lu]\n", nbytes);
    lock();
    open_ledger();
    append_to_journal(&line);
    unlock();
}

/* A handler that is registered before the program starts runs after every library's destructors. */
__attribute__((constructor)) static void await_exit(void) {
    const char *kernel_check = getenv(KERNEL_VARIABLE);
    first_process = own_pid();
    if (is_watching() && !(kernel_check && is_same(kernel_check, "no"))) on_exit(count_at_exit, NULL);
}
