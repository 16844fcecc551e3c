// Leaks a lock, or with an argument a heap block, from one stack of inlined, static and stripped functions.
#include <cstdlib>
#include <sys/mman.h>

#define KEPT __attribute__((noinline))
extern "C" void api(void (*callback)());

#ifdef LIBRARY
extern "C" int never_called() { return 1; }
static KEPT void hidden(void (*callback)()) { callback(); __asm__ volatile(""); }
void api(void (*callback)()) { hidden(callback); __asm__ volatile(""); }
#else
static void *(*volatile acquire)(size_t, size_t);

static inline __attribute__((always_inline)) void inlined(size_t address) { if (acquire(address, 1) == &acquire) abort(); }

namespace io {
KEPT void pin(size_t address) { inlined(address); }
static KEPT void stage() { pin(acquire == calloc ? 1 : (size_t)&acquire); __asm__ volatile(""); }
}

int main(int argc, char **argv) {
    acquire = argc > 1 ? calloc : (void *(*)(size_t, size_t))(void *)mlock;
    if (getenv("FROM_MAIN"))
        inlined(argc > 1 ? 1 : (size_t)&acquire);
    else
        api(io::stage);
    return 0;
}
#endif
