/* MPI's requests and their buffers. "wrong" makes each marked mistake, and "correct" does only what is legal. */
#include "cases.h"
#include <mpi.h>
#include <pthread.h>
#include <sys/resource.h>

#define SELF MPI_COMM_SELF
#define WORLD MPI_COMM_WORLD
static int value, rank;

static void send_one(int tag) { MPI_Send(&value, 1, MPI_INT, 0, tag, SELF); }
static void post(void *buffer, int tag, MPI_Request *request) { MPI_Irecv(buffer, 1, MPI_INT, 0, tag, SELF, request); } // @post

static void cancel(MPI_Request *request) {
    MPI_Cancel(request);
    MPI_Wait(request, MPI_STATUS_IGNORE);
}

/* The address stays usable, so that the operation can finish. */
static void replace(char *buffer) {
    munmap(buffer, SIZE);
    CHECK(mmap(buffer, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == buffer);
}

static void wrong(void) {
    MPI_Request request, sends[3], forgotten;
    MPI_Datatype absolute;
    MPI_Aint address;
    char *block = malloc(64);
    post(block + 32, 1, &request);
    free(block); // @small
    cancel(&request);
    post(block = malloc(1 << 20), 1, &request);
    free(block); // @large
    cancel(&request);
    post(block = malloc(64), 1, &request);
    block = realloc(block, 1 << 22); // @moved
    cancel(&request);
    post(block = pages(SIZE), 1, &request);
    munmap(block, SIZE); // @unmapped
    cancel(&request);
    MPI_Alloc_mem(64, MPI_INFO_NULL, &block);
    post(block, 1, &request);
    MPI_Free_mem(block); // @returned
    cancel(&request);
    MPI_Recv_init(block = malloc(64), 1, MPI_INT, 0, 1, SELF, &request);
    MPI_Start(&request);
    free(block); // @persistent
    cancel(&request);
    MPI_Request_free(&request);
    MPI_Get_address(block = malloc(64), &address);
    MPI_Type_create_hindexed(1, (int[]){1}, &address, MPI_INT, &absolute);
    MPI_Type_commit(&absolute);
    MPI_Irecv(MPI_BOTTOM, 1, absolute, 0, 1, SELF, &request);
    MPI_Type_free(&absolute);
    free(block); // @bottom
    cancel(&request);

    /* These are done at once, and so share a handle. */
    MPI_Isend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, SELF, &sends[0]);
    MPI_Isend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, SELF, &forgotten); // @forgotten
    MPI_Isend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, SELF, &sends[1]);
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
    /* The later rounds' stacks are retraced, and they differ only beyond the direct caller. */
    for (int round = 0; round < 3; round++) {
        post(&value, 2, &request);
        cancel(&request);
        post(&value, 3, &request); // @caller
        MPI_Cancel(&request);
    }
}

static int wait_at_finalize(MPI_Comm communicator, int key, void *request, void *extra) { return MPI_Wait(request, MPI_STATUS_IGNORE); }

static void complete(int way, MPI_Request pair[2]) {
    int flag = 0, index, count = 0, indices[2];
    if (way == 0) MPI_Wait(&pair[1], MPI_STATUS_IGNORE);
    if (way == 1) MPI_Waitall(2, pair, MPI_STATUSES_IGNORE);
    if (way == 2) MPI_Waitany(2, pair, &index, MPI_STATUS_IGNORE);
    if (way == 3) MPI_Waitsome(2, pair, &count, indices, MPI_STATUSES_IGNORE);
    while (way == 4 && !flag) MPI_Test(&pair[1], &flag, MPI_STATUS_IGNORE);
    while (way == 5 && !flag) MPI_Testall(2, pair, &flag, MPI_STATUSES_IGNORE);
    while (way == 6 && !flag) MPI_Testany(2, pair, &index, &flag, MPI_STATUS_IGNORE);
    while (way == 7 && !count) MPI_Testsome(2, pair, &count, indices, MPI_STATUSES_IGNORE);
}

static void correct(void) {
    static MPI_Request last, many[300];
    MPI_Request pair[2] = {MPI_REQUEST_NULL}, request;
    int flag = 0, key;
    char *block, *other;
    for (int way = 0; way < 16; way++) {
        (way < 8 ? MPI_Irecv : MPI_Recv_init)(block = malloc(64), 1, MPI_INT, 0, 0, SELF, &pair[1]);
        if (way >= 8) MPI_Startall(1, &pair[1]);
        send_one(0);
        complete(way % 8, pair);
        free(block);
        if (way >= 8) MPI_Request_free(&pair[1]);
    }
    MPI_Issend(block = calloc(1, 64), 1, MPI_INT, 0, 0, SELF, &request);
    MPI_Request_free(&request);
    MPI_Recv(&value, 1, MPI_INT, 0, 0, SELF, MPI_STATUS_IGNORE);
    free(block);
    post(block = malloc(64), 0, &request);
    send_one(0);
    while (!flag) MPI_Request_get_status(request, &flag, MPI_STATUS_IGNORE);
    free(block);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    MPI_Irecv(block = malloc(64), 0, MPI_INT, 0, 1, SELF, &pair[0]);
    MPI_Irecv(other = malloc(64), 1, MPI_INT, MPI_PROC_NULL, 1, SELF, &pair[1]);
    free(block);
    free(other);
    MPI_Cancel(&pair[0]);
    MPI_Waitall(2, pair, MPI_STATUSES_IGNORE);

    /* Small sends share a handle, and the program swaps the two copies. */
    MPI_Isend(block = calloc(1, 64), 1, MPI_INT, !rank, 0, WORLD, &pair[0]);
    MPI_Isend(other = calloc(1, 64), 1, MPI_INT, !rank, 0, WORLD, &pair[1]);
    request = pair[0], pair[0] = pair[1], pair[1] = request;
    for (int left = 2; left; left--) MPI_Recv(&value, 1, MPI_INT, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&pair[1], MPI_STATUS_IGNORE);
    free(block);
    MPI_Wait(&pair[0], MPI_STATUS_IGNORE);
    free(other);

    block = malloc(sizeof many);
    for (int index = 0; index < 300; index++) post(block + index * sizeof value, 0, &many[index]);
    for (int index = 0; index < 300; index++) send_one(0);
    MPI_Waitall(300, many, MPI_STATUSES_IGNORE);
    free(block);
    post(&key, 4, &last);
    send_one(4);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, wait_at_finalize, &flag, NULL);
    MPI_Comm_set_attr(SELF, flag, &last);
}

/* Both ranks lose both buffers under each call. Its mark has the number of ranks that use either. */
static void collectives(void) {
    char *in = pages(SIZE), *out = pages(SIZE);
    int ones[] = {1, 1}, zeros[] = {0, 0}, offsets[] = {0, 4};
    MPI_Datatype types[] = {MPI_INT, MPI_INT};
    MPI_Request request;
#define LOSING(buffer, call) call, replace(buffer), MPI_Wait(&request, MPI_STATUS_IGNORE)
    LOSING(in, MPI_Ibcast(in, 1, MPI_INT, 0, WORLD, &request)); // @2
    LOSING(out, MPI_Igather(in, 1, MPI_INT, out, 1, MPI_INT, 0, WORLD, &request)); // @1
    LOSING(out, MPI_Igatherv(in, 1, MPI_INT, out, rank ? NULL : ones, rank ? NULL : offsets, MPI_INT, 0, WORLD, &request)); // @1
    LOSING(in, MPI_Iscatter(in, 1, rank ? MPI_INT : MPI_DATATYPE_NULL, out, 1, MPI_INT, 1, WORLD, &request)); // @1
    LOSING(out, MPI_Ireduce(in, out, 1, MPI_INT, MPI_SUM, 1, WORLD, &request)); // @1
    LOSING(in, MPI_Iallreduce(in, out, 1, MPI_INT, MPI_SUM, WORLD, &request)); // @2
    LOSING(out, MPI_Iallgather(MPI_IN_PLACE, 1, MPI_DATATYPE_NULL, out, 1, MPI_INT, WORLD, &request)); // @2
    LOSING(out, MPI_Ialltoallv(MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, out, ones, offsets, MPI_INT, WORLD, &request)); // @2
    LOSING(in, MPI_Ialltoallv(in, zeros, zeros, MPI_INT, out, zeros, zeros, MPI_INT, WORLD, &request)); // @0
    LOSING(out, MPI_Ialltoallw(in, ones, offsets, types, out, ones, offsets, types, WORLD, &request)); // @2
}

static void one_sided(void) {
    MPI_Win window;
    MPI_Request request;
    char *base, *buffer = pages(SIZE);
    MPI_Win_allocate(64, 1, MPI_INFO_NULL, WORLD, &base, &window);
    MPI_Win_lock_all(0, window);
    for (int way = 0; way < 3; way++) {
        MPI_Rput(buffer, 1, MPI_INT, !rank, 0, 1, MPI_INT, window, &request);
        if (way == 0) MPI_Win_flush_local(!rank, window);
        if (way == 2) MPI_Win_unlock_all(window);
        if (way != 1) replace(buffer);
        if (way == 1) munmap(buffer, SIZE); // @unflushed
        CHECK(mmap(buffer, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == buffer);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Win_free(&window);
}

static void *wait_for(void *request) { return MPI_Wait(request, MPI_STATUS_IGNORE), NULL; }

/* The message is empty, so nothing is written to the buffer that has gone. */
static void free_during_a_wait(void) {
    MPI_Request request;
    pthread_t waiter;
    char *block = malloc(64);
    post(block, 1, &request);
    pthread_create(&waiter, NULL, wait_for, &request);
    usleep(20000);
    free(block); // @meanwhile
    MPI_Send(NULL, 0, MPI_INT, 0, 1, SELF);
    pthread_join(waiter, NULL);
}

static void *churn(void *tag) {
    for (int round = 0; round < value; round++) {
        MPI_Request pair[2];
        int is_mapped = (long)tag % 2; /* The kernel gives these addresses to the next thread that asks. */
        void *in = is_mapped ? pages(SIZE) : malloc(64), *out = calloc(1, 64);
        MPI_Irecv(in, 1, MPI_INT, 0, (long)tag, SELF, &pair[0]);
        MPI_Isend(out, 1, MPI_INT, 0, (long)tag, SELF, &pair[1]);
        MPI_Waitall(2, pair, MPI_STATUSES_IGNORE);
        if (is_mapped)
            munmap(in, SIZE);
        else
            free(in);
        free(realloc(out, 4096));
    }
    return NULL;
}

static long peak_kibibytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, IS("threads") || IS("waiting") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    if (IS("wrong")) wrong();
    if (IS("correct")) correct();
    if (IS("collectives")) collectives();
    if (IS("one-sided")) one_sided();
    if (IS("waiting")) free_during_a_wait();
    if (IS("threads")) {
        pthread_t threads[4];
        value = atoi(argv[2]);
        for (long index = 0; index < 4; index++) pthread_create(&threads[index], NULL, churn, (void *)index);
        for (long index = 0; index < 4; index++) pthread_join(threads[index], NULL);
    }
    if (IS("growth")) {
        value = 1000, churn(NULL);
        long before = peak_kibibytes();
        value = atoi(argv[2]) / 2, churn(NULL);
        printf("%ld\n", peak_kibibytes() - before);
    }
    MPI_Finalize(); // @finalized
}
