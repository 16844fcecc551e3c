/* The watcher calls getrlimit under its lock, as it writes its journal. This one disturbs it there. */
#include "cases.h"
#include <errno.h>
#include <pthread.h>
#include <sys/resource.h>

static pthread_t rival;
static _Atomic int inside, calls;

static void *lock_a_page(void *page) { return CHECK(!mlock(page, 1) && !munlock(page, 1)), NULL; }

int getrlimit(__rlimit_resource_t resource, struct rlimit *limit) {
    CHECK(!inside++);
    if (!calls++) CHECK(!pthread_create(&rival, NULL, lock_a_page, pages(SIZE)));
    usleep(10000);
    inside--;
    errno = ENOTTY;
    return -1;
}

int main(void) {
    char *memory = pages(SIZE);
    errno = EDOM;
    CHECK(!mlock(memory, SIZE) && errno == EDOM);
    CHECK((memory = mremap(memory, SIZE, 2 * SIZE, MREMAP_MAYMOVE)) != MAP_FAILED && errno == EDOM);
    CHECK(!munmap(memory, 2 * SIZE) && errno == EDOM);
    CHECK(calls && !pthread_join(rival, NULL));
    puts("undisturbed");
}
