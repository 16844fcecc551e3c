/* The programs of native_watcher.py. Each prints the CPU seconds that one round of its loop takes, at best. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static double best_of(int repeats, void (*work)(void)) {
    double best = 1e9;
    while (repeats--) {
        struct timespec start, end;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
        work();
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
        double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
        if (seconds < best) best = seconds;
    }
    return best;
}

#ifdef WITH_DELETE
void *operator_new(size_t nbytes) __asm__("_Znwm");
void operator_delete(void *block) __asm__("_ZdlPv");
#define malloc operator_new
#define free operator_delete
#endif

enum { LIVE = 4096, LOCKED = 8, BUFFER = 1 << 16, KEY = 32 };
static char *blocks[LIVE], *buffers[LOCKED];

/* Replaces live blocks of 16 to 1,039 bytes at random, and does next to nothing else. */
static void churn(void) {
    static unsigned long random = 1;
    for (int step = 0; step < 100000; step++) {
        random = random * 6364136223846793005u + 1442695040888963407u;
        char **block = &blocks[(random >> 33) % LIVE];
        free(*block);
        *(*block = malloc(16 + (random >> 54))) = 1;
    }
}

#ifdef WITH_MPI
#include <mpi.h>

static int rank;
static void *message;

static void ping_pong(void) {
    for (int turn = 0; turn < 400; turn++) {
        if (turn % 2 == rank)
            MPI_Send(message, 1024, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(message, 1024, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void nonblocking_ping_pong(void) {
    for (int turn = 0; turn < 400; turn++) {
        MPI_Request request;
        if (turn % 2 == rank)
            MPI_Isend(message, 1024, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &request);
        else
            MPI_Irecv(message, 1024, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

static void make_and_free_datatypes(void) {
    for (int turn = 0; turn < 100; turn++) {
        MPI_Datatype type;
        MPI_Type_vector(16, 1, 16, MPI_INT, &type);
        MPI_Type_commit(&type);
        MPI_Type_free(&type);
    }
}

static void churn_among_receives(void) {
    MPI_Request requests[LOCKED];
    for (int index = 0; index < LOCKED; index++) {
        for (int block = index; block < LIVE && !buffers[index]; block += LOCKED) blocks[block] = malloc(1024);
        if (!buffers[index]) buffers[index] = malloc(BUFFER);
        MPI_Irecv(buffers[index], BUFFER, MPI_BYTE, 0, 0, MPI_COMM_SELF, &requests[index]);
    }
    churn();
    for (int index = 0; index < LOCKED; index++) MPI_Cancel(&requests[index]);
    MPI_Waitall(LOCKED, requests, MPI_STATUSES_IGNORE);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Alloc_mem(1024, MPI_INFO_NULL, &message);
    memset(message, 0, 1024);
    void (*work)(void) = ping_pong;
    if (!strcmp(argv[2], "nonblocking")) work = nonblocking_ping_pong;
    if (!strcmp(argv[2], "types")) work = make_and_free_datatypes;
    if (!strcmp(argv[2], "pending")) work = churn_among_receives;
    double seconds = best_of(atoi(argv[1]), work);
    if (!rank) printf("%g\n", seconds);
    MPI_Free_mem(message);
    return MPI_Finalize();
}
#else
static void lock_and_unlock(void) {
    for (int step = 0; step < 200; step++)
        if (mlock(blocks, 1) || munlock(blocks, 1)) exit(1);
}

/* About the cheapest calls that there are, through the two functions that the watcher stands in front of for io_uring. */
static void call_the_kernel(void) {
    for (int step = 0; step < 2000; step++) syscall(SYS_getppid), close(1000);
}

int main(int argc, char **argv) {
    size_t nbytes = !strcmp(argv[2], "held") ? BUFFER : !strcmp(argv[2], "keys") ? KEY : 0;
    int locked = nbytes ? LOCKED : 0;
    for (int index = 0; index < locked; index++) { /* Among the blocks, so that no bound rules those out. */
        for (int block = index; block < LIVE; block += LOCKED) blocks[block] = malloc(1024);
        if (mlock(buffers[index] = malloc(nbytes), nbytes)) return 1;
    }
    void (*work)(void) = !strcmp(argv[2], "mlock") ? lock_and_unlock : !strcmp(argv[2], "syscall") ? call_the_kernel : churn;
    printf("%g\n", best_of(atoi(argv[1]), work));
    for (int index = 0; index < locked; index++) munlock(buffers[index], nbytes);
}
#endif
