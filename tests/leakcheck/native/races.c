/* Correct programs, in which one thread takes an address or a handle the moment that another gives it up. */
#include "cases.h"
#include <dlfcn.h>
#include <liburing.h>

extern void *(*meanwhile)(void *), *(*before_the_lock)(void *);
int MPI_Alloc_mem(size_t nbytes, void *info, void **memory), MPI_Free_mem(void *memory);
static void *here, *there, *plugin;

static void map_here(void) { CHECK(mmap(here, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == here); }
static void move(void *from, void *to) { CHECK(mremap(from, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to); }

static void *map_and_lock(void *unused) { return map_here(), CHECK(!mlock(here, SIZE)), NULL; }
static void *map_and_unmap(void *unused) { return map_here(), CHECK(!munmap(here, SIZE)), NULL; }
static void *move_here(void *unused) { return move(there, here), NULL; }
static void *unmap(void *unused) { return CHECK(!munmap(here, SIZE)), NULL; }
static void *allocate(void *unused) { return CHECK(!MPI_Alloc_mem(SIZE, NULL, &here)), NULL; }
static void *release(void *unused) { return CHECK(!MPI_Free_mem(here)), NULL; }
static void *allocate_and_free(void *unused) { return allocate(NULL), release(NULL); }

static void *load(void *unused) {
    CHECK(plugin = dlopen(getenv("PLUGIN"), RTLD_NOW));
    ((void (*)(void))dlsym(plugin, "start"))();
    return NULL;
}

static void *load_later(void *unused) { return before_the_lock = load, NULL; }

/* Writes so many stacks that the watcher forgets those that nothing refers to. */
static void descend(int left) {
    if (!left) return CHECK(!mlock(here, SIZE) && !munlock(here, SIZE));
    descend(left - 1);
    descend(left - 1);
}

static void *vary_stacks(void *unused) { return descend(12), NULL; }

int main(int argc, char **argv) {
    here = pages(SIZE);
    CHECK(!mlock(there = pages(SIZE), SIZE));
    if (IS("locked-once-unmapped")) {
        meanwhile = map_and_lock;
        CHECK(!munmap(here, SIZE) && !munlock(here, SIZE));
    } else if (IS("moved-in-once-unmapped")) {
        meanwhile = move_here;
        CHECK(!munmap(here, SIZE));
        there = here;
    } else if (IS("unmapped-once-moved-out")) {
        void *target = here;
        here = there;
        meanwhile = map_and_unmap;
        move(here, there = target);
    } else if (IS("allocated-once-freed") || IS("freed-again-once-freed")) {
        allocate(NULL);
        meanwhile = IS("allocated-once-freed") ? allocate : allocate_and_free;
        MPI_Free_mem(here);
        if (IS("allocated-once-freed")) MPI_Free_mem(here);
    } else if (IS("shared-handle")) {
        allocate(NULL);
        allocate(NULL);
        meanwhile = release;
        release(NULL);
    } else if (IS("forgotten-once-numbered")) { /* The second round knows its stack, and takes the lock only to use it. */
        for (int round = 0; round < 2; round++) {
            if (round) before_the_lock = vary_stacks;
            CHECK(!mlock(here, SIZE)); // @numbered
            if (!round) CHECK(!munlock(here, SIZE));
        }
    } else if (IS("reloaded-once-found-gone")) {
        load(NULL);
        meanwhile = load_later;
        CHECK(!dlclose(plugin) && !before_the_lock && !dlclose(plugin));
    } else if (IS("loaded-once-unloaded")) {
        void *larger = dlopen(getenv("LARGER_PLUGIN"), RTLD_NOW);
        meanwhile = load;
        CHECK(larger && !dlclose(larger) && !dlclose(plugin));
    } else { /* A tag's completion tells whichever thread reaps it that the buffer is free to go. */
        struct io_uring ring;
        struct iovec buffer = {here, SIZE}, nothing = {0};
        CHECK(!io_uring_queue_init(2, &ring, 0) && !io_uring_register_buffers_tags(&ring, &buffer, &(__u64){1}, 1));
        meanwhile = unmap;
        if (IS("unmapped-once-replaced")) CHECK(io_uring_register_buffers_update_tag(&ring, 0, &nothing, &(__u64){0}, 1) == 1);
        CHECK(!io_uring_unregister_buffers(&ring));
    }
    CHECK(!meanwhile && !munlock(there, SIZE));
}
