/* The two system calls that pin a range in an io_uring slot and unpin it, and nothing else. */
#define _GNU_SOURCE
#include <linux/io_uring.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static void set_slot(int ring, void *address, size_t nbytes) {
    struct iovec range = {address, nbytes};
    struct io_uring_rsrc_update2 update = {.data = (unsigned long)&range, .nr = 1};
    if (syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof update) < 0) abort();
}

void pin_and_unpin(int ring, void *address, size_t nbytes, long times) {
    while (times--) {
        set_slot(ring, address, nbytes);
        set_slot(ring, NULL, 0);
    }
}
