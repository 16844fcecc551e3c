/* Resizing and cloning, and rings with no descriptor. The status is 77 if the kernel is too old for the case. */
#include "cases.h"
#include <liburing.h>

#define NEEDS(call) ((call) == -EINVAL ? exit(77) : (void)0)

int main(int argc, char **argv) {
    struct io_uring ring, clone;
    NEEDS(io_uring_queue_init(2, &ring, IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN));
    CHECK(!io_uring_queue_init(2, &clone, 0));
    struct iovec buffers[] = {{malloc(SIZE), SIZE}, {malloc(SIZE), SIZE}};
    CHECK(!io_uring_register_buffers(&ring, buffers, 2)); // @made

    if (IS("resized")) {
        void *queue = ring.sq.khead;
        NEEDS(io_uring_resize_rings(&ring, &(struct io_uring_params){.sq_entries = 4096, .cq_entries = 16384}));
        CHECK(queue != ring.sq.khead);
    }
    if (IS("no-descriptor")) CHECK(io_uring_register_ring_fd(&ring) == 1 && io_uring_close_ring_fd(&ring) == 1);
    if (IS("cloned")) NEEDS(io_uring_clone_buffers(&clone, &ring)); // @cloned
    if (IS("part")) NEEDS(io_uring_clone_buffers_offset(&clone, &ring, 3, 1, 1, 0)); // @part
    if (IS("replaced")) {
        struct iovec old = {malloc(SIZE), SIZE};
        CHECK(!io_uring_register_buffers(&clone, &old, 1));
        NEEDS(__io_uring_clone_buffers(&clone, &ring, IORING_REGISTER_DST_REPLACE)); // @replaced
        free(old.iov_base);
    }
    int is_cloned = IS("cloned") || IS("part") || IS("replaced"), is_correct = argc < 3;
    if (!is_cloned && !is_correct) return 0;

    CHECK(!io_uring_unregister_buffers(&ring));
    io_uring_queue_exit(&ring);
    if (is_cloned && is_correct) CHECK(!io_uring_unregister_buffers(&clone));
    free(buffers[0].iov_base), free(buffers[1].iov_base); // @freed
}
