/* Frees a full table of buffers and then closes their ring. It prints how many bytes the process has read. */
#include "cases.h"
#include <liburing.h>
#include <pthread.h>
#include <semaphore.h>

static struct io_uring ring;
static sem_t has_looked;

/* While one reader has the ring's lock, newer kernels tell another nothing. */
static void *observe(void *unused) {
    char path[64], text[64];
    sprintf(path, "/proc/self/fdinfo/%d", ring.ring_fd);
    int file = open(path, O_RDONLY);
    while (pread(file, text, sizeof text, 0) > 0) sem_post(&has_looked);
    return NULL;
}

int main(int argc, char **argv) {
    static struct iovec buffers[1000];
    int count = IS("observed") ? 200 : 1000;
    pthread_t observer;
    char text[256] = "";
    for (int index = 0; index < count; index++) buffers[index] = (struct iovec){malloc(16), 16};
    CHECK(!io_uring_queue_init(2, &ring, 0) && !io_uring_register_buffers(&ring, buffers, count));
    for (int index = 0; index <= count; index++) {
        if (index == (IS("used") ? count : 0)) {
            io_uring_prep_nop(io_uring_get_sqe(&ring));
            CHECK(io_uring_submit_and_wait(&ring, 1) == 1);
        }
        if (index == 1 && IS("observed"))
            CHECK(!sem_init(&has_looked, 0, 0) && !pthread_create(&observer, NULL, observe, NULL) && !sem_wait(&has_looked));
        if (IS("observed")) usleep(500); /* So that the observer gets a core. */
        if (index < count) free(buffers[index].iov_base); // @freed
    }
    io_uring_queue_exit(&ring); // @closed
    CHECK(fgets(text, sizeof text, fopen("/proc/self/io", "r")));
    puts(text + strlen("rchar:"));
}
