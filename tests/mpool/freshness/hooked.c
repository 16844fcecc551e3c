/* What the tests of the hooks cannot do from Python. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

char zeroed_data[1 << 20]; /* The loader maps it as private memory, and unmaps it at dlclose. */
atomic_long events, rounds, failures;

/* As Go's runtime makes one. No hook sees it. */
long inline_call(long number, long a, long b, long c, long d, long e, long f) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#endif
}

void count_event(void) { events++; }

static void discard(void *page) { madvise(page, getpagesize(), MADV_DONTNEED); }

/* This is the plight of a signal handler that has interrupted the lock's holder. */
void discard_holding(pthread_mutex_t *lock, void *page) {
    pthread_mutex_lock(lock);
    discard(page);
    pthread_mutex_unlock(lock);
}

/* The child runs no fork handlers. If it has memory of its own, it finds the lock held by a thread that it lacks. */
int discard_in_a_child(pthread_mutex_t *lock, void *page, int shares_memory) {
    int status;
    if (!shares_memory) pthread_mutex_lock(lock);
    pid_t child = shares_memory ? vfork() : syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        discard(page);
        _exit(0);
    }
    if (!shares_memory) pthread_mutex_unlock(lock);
    return waitpid(child, &status, 0) == child ? status : -1;
}

int empty_in_a_child(int file, long nbytes, int punches_a_hole) {
    int status;
    pid_t child = vfork();
    if (child == 0 && punches_a_hole) _exit(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, nbytes));
    if (child == 0) _exit(ftruncate(file, 0) || ftruncate(file, nbytes));
    return waitpid(child, &status, 0) == child ? status : -1;
}

static void *signalled_page;

static void on_signal(int number) {
    events++;
    discard(signalled_page);
    rounds++;
}

void discard_on_a_timer(void *page, long microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    signalled_page = page;
    signal(SIGALRM, on_signal);
    setitimer(ITIMER_REAL, &timer, NULL);
}

static void *map_for_ever(void *first_seed) {
    unsigned seed = (unsigned)(size_t)first_seed;
    for (size_t page = getpagesize();; rounds++) {
        size_t nbytes = page * (1 + rand_r(&seed) % 64), grown = nbytes + page * (1 + rand_r(&seed) % 64);
        char *first = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (first == MAP_FAILED) abort();
        *first = 1;
        for (; nbytes < grown; nbytes += 8 * page) {
            char *moved = mremap(first, nbytes, nbytes + 8 * page, MREMAP_MAYMOVE);
            if (moved == MAP_FAILED) {
                failures++;
                break;
            }
            first = moved;
        }
        if (*first != 1 || madvise(first, page, MADV_DONTNEED) || *first != 0) abort();
        if (mprotect(first, nbytes, PROT_READ) || syscall(SYS_getppid) != getppid()) abort();
        if (munmap(first + 1, page) != -1 || errno != EINVAL) abort();
        if (rounds % 2 ? munmap(first, nbytes) : syscall(SYS_munmap, first, nbytes)) abort();
    }
}

/* The threads abort if a call gives a wrong result. They only count each mremap that fails. */
void start_mapping(int threads) {
    for (pthread_t thread; threads--;)
        if (pthread_create(&thread, NULL, map_for_ever, (void *)(size_t)threads)) abort();
}
