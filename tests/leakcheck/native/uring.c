#include "cases.h"
#include <liburing.h>

int main(int argc, char **argv) {
    struct io_uring ring;
    CHECK(!io_uring_queue_init(2, &ring, 0));
    char *memory = IS("freed") ? malloc(SIZE) : pages(SIZE);
    struct iovec halves[] = {{memory, SIZE / 2}, {memory + SIZE / 2, SIZE / 2}}, nothing = {0};
    if (IS("sparse")) {
        __u64 tags[2] = {0};
        CHECK(!io_uring_register_buffers_sparse(&ring, 8));
        CHECK(io_uring_register_buffers_update_tag(&ring, 3, halves, tags, 2) == 2); // @sparse
        CHECK(io_uring_register_buffers_update_tag(&ring, 3, &nothing, tags, 1) == 1);
        return 0;
    }
    if (IS("unknown")) io_uring_unregister_buffers(&ring); // @unknown
    CHECK(!io_uring_register_buffers(&ring, halves, 2)); // @made
    if (IS("leak")) return 0;
    if (IS("unmapped")) munmap(memory, SIZE); // @unmapped
    if (IS("freed")) free(memory); // @freed
    if (!IS("closed")) CHECK(!io_uring_unregister_buffers(&ring)); // @released
    if (IS("twice")) io_uring_unregister_buffers(&ring); // @twice
    io_uring_queue_exit(&ring); // @closed
}
