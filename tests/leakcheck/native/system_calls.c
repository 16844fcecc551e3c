/* Pins memory through syscall(), in the way that its first argument names, and then does what the second says. */
#include "cases.h"
#include <errno.h>
#include <liburing.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define THEN(name) (!strcmp(argv[2], name))
#define REGISTER(...) syscall(SYS_io_uring_register, ring.ring_fd, __VA_ARGS__)

static void submit_one(struct io_uring *ring) {
    io_uring_prep_nop(io_uring_get_sqe(ring));
    CHECK(io_uring_submit(ring) == 1);
}

/* A ring lasts, and keeps its buffers pinned, until its mappings are gone as well as its descriptor. */
static void unmap_ring(struct io_uring *ring) {
    CHECK(ring->features & IORING_FEAT_SINGLE_MMAP);
    CHECK(!munmap(ring->sq.sqes, *ring->sq.kring_entries * sizeof *ring->sq.sqes) && !munmap(ring->sq.ring_ptr, ring->sq.ring_sz));
}

int main(int argc, char **argv) {
    struct io_uring ring;
    struct iovec buffer = {pages(SIZE), SIZE};
    struct io_uring_rsrc_register table = {.nr = 1, .data = (size_t)&buffer};
    struct io_uring_rsrc_register sparse = {.nr = 4, .flags = IORING_RSRC_REGISTER_SPARSE};
    struct io_uring_rsrc_update2 update = {.offset = 2, .data = (size_t)&buffer, .nr = 1};
    CHECK(!io_uring_queue_init(2, &ring, 0));
    CHECK(REGISTER(IORING_REGISTER_BUFFERS2, 8L, sizeof table) == -1 && errno == EFAULT);

    if (IS("mlock")) CHECK(!syscall(SYS_mlock, buffer.iov_base, SIZE)); // @mlock
    if (IS("mlock2")) CHECK(!syscall(SYS_mlock2, buffer.iov_base, SIZE, 0)); // @mlock2
    if (IS("buffers")) CHECK(!REGISTER(IORING_REGISTER_BUFFERS, &buffer, 1)); // @buffers
    if (IS("table")) CHECK(!REGISTER(IORING_REGISTER_BUFFERS2, &table, sizeof table)); // @table
    if (IS("update")) CHECK(!REGISTER(IORING_REGISTER_BUFFERS2, &sparse, sizeof sparse));
    if (IS("update")) CHECK(REGISTER(IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof update) == 1); // @update
    submit_one(&ring);

    if (!vfork()) _exit(close(ring.ring_fd));
    CHECK(wait(NULL) > 0);
    if (THEN("correct")) CHECK(!(*argv[1] == 'm' ? syscall(SYS_munlock, buffer.iov_base, SIZE) : REGISTER(IORING_UNREGISTER_BUFFERS, 0L, 0)));
    if (THEN("mixed")) CHECK(!io_uring_unregister_buffers(&ring));
    if (THEN("unmapped") || THEN("torn-down") || THEN("used")) syscall(SYS_munmap, buffer.iov_base, SIZE); // @unmapped
    if (THEN("used")) submit_one(&ring);
    if (THEN("closed") || THEN("closed-by-number") || THEN("torn-down") || THEN("used")) unmap_ring(&ring);
    if (THEN("closed") || THEN("left-mapped") || THEN("torn-down") || THEN("used")) close(ring.ring_fd); // @closed
    if (THEN("closed-by-number")) syscall(SYS_close, ring.ring_fd); // @closed-by-number
}
